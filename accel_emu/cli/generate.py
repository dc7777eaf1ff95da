"""`accel-emu generate`."""

import itertools
import json
import secrets
import statistics
import time
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
import typer
from rich.console import Console
from rich.progress import Progress

import accel_emu as ae
from accel_emu.backend import host_memory
from accel_emu.cli import options, ranks
from accel_emu.errors import lines_of_workloads
from accel_emu.workloads.checkpoints import Checkpoint
from accel_emu.workloads.llama.config import Config
from accel_emu.workloads.llama.model import MOST_TOKENS, Llama, planned
from accel_emu.workloads.llama.text import Text


def _picker(temperature: float, seed: int | None) -> Callable[[Any], Any]:
    rng = np.random.default_rng(seed)

    def pick(logits: Any) -> Any:
        if not np.isfinite(logits).all():
            raise ae.ArgumentError("the model's logits are not finite; its weights may be damaged")
        return np.argmax(
            logits + temperature * rng.gumbel(size=logits.shape) if temperature else logits
        )

    return pick


def _load(ctx: ae.Context, files: Checkpoint, length: int, console: Console) -> Llama:
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Loading", total=None)
        if not console.is_terminal:
            console.out(f"Loading {files.name}")
        return Llama(
            ctx, files, length, lambda done, total: bar.update(task, completed=done, total=total)
        )


def _one_warm_step(model: Llama, token: int) -> float:
    """Feeds the last position again, to time a run that was too short to have a warm step."""
    for _ in range(3):
        model.position -= 1
        started = time.perf_counter()
        model.feed([token])
    return time.perf_counter() - started


def _estimates(model: Llama, ids: list[int]) -> str:
    """Leaves the cache empty, as it was."""
    with lines_of_workloads():
        with model.ctx.profile() as prefill:
            model.run(ids)
        with model.ctx.profile() as step:
            model.run(ids[-1:])
    model.position = 0
    return (
        f"The prompt (tokens: {len(ids):,})\n{prefill}\n\n"
        f"The next token, at an estimated {1 / step.seconds:,.1f} a second\n{step}"
    )


def generate(
    model: Annotated[str, typer.Argument(help="A Llama-family model: a hub name or a folder.")],
    prompt: Annotated[str, typer.Option(help="The text to continue.")],
    chips: Annotated[int, typer.Option(min=1, help="How many virtual chips share the model.")] = 1,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="It may stop sooner.")] = 64,
    chat: Annotated[bool, typer.Option("--chat", help="Use the model's chat template.")] = False,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    seed: Annotated[int | None, typer.Option(min=0, help="For a temperature above 0.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object alone.")] = False,
    backend: options.Backend = "auto",
    profile: options.Profile = False,
    mpi: options.Mpi = False,
) -> None:
    """Continue a prompt with a language model that runs on virtual chips."""
    comm = ranks.world(mpi)
    ctx, files = ae.Context(chips, backend=backend, comm=comm), Checkpoint(model)
    console = Console(stderr=True, quiet=bool(comm and comm.rank), highlight=False)
    if comm and seed is None:  # every rank picks the tokens
        seed = comm.bcast(secrets.randbits(64))
    config, new, seconds, shown = Config.of(files.settings("config.json")), [], [], 0
    ids = (text := Text(files)).encode(prompt, chat)
    if len(ids) >= (room := min(config.context_length, MOST_TOKENS)):
        raise ae.ArgumentError(
            f"the prompt has {len(ids):,} tokens, but the model's context length is {room:,}, the "
            f"new tokens included; it is held to a sliding window, and to {MOST_TOKENS:,}"
        )
    count = min(max_new_tokens, room - len(ids))
    sizes, stops = planned(ctx, config, len(ids) + count), text.stop_ids()
    if ctx.backend.runs_host_arrays:
        host_memory.check_fits(len(ctx.local_chips) * sizes.hbm_bytes(config))
    llama = _load(ctx, files, len(ids) + count, console)
    if not ctx.backend.has_values:
        if as_json or not profile:
            raise ae.ArgumentError("--backend timing makes no text; use --profile, and no --json")
        typer.echo(_estimates(llama, ids))
        return
    estimates = _estimates(llama, ids) if profile else None
    started = time.perf_counter()
    for token in itertools.islice(llama.generate(ids, _picker(temperature, seed)), count):
        seconds.append(time.perf_counter() - started)
        new.append(token)
        if token in stops:
            break
        # A character may take several tokens.
        if not as_json and (ready := text.after(ids, new).rstrip("\ufffd"))[shown:]:
            print(ready[shown:], end="", flush=True)
            shown = len(ready)
        started = time.perf_counter()
    rate = 1 / statistics.median(seconds[3:] or [_one_warm_step(llama, new[-1])])
    if as_json:
        result = {"prompt_ids": ids, "token_ids": new, "text": text.after(ids, new)}
        print(json.dumps(result | {"tokens_per_second": rate}))
    else:
        print(text.after(ids, new)[shown:], flush=True)
        where = f"{chips} x {ctx.backend.name}"
        console.out(f"Tokens: {len(new)} on {where}, {rate:.1f} a second once warm")
    if estimates:
        console.out(f"\n{estimates}")
