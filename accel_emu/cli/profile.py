"""`accel-emu profile`: runs a script, and estimates the time of each context that it makes."""

import os
from pathlib import Path
from typing import Annotated

import typer

from accel_emu import context
from accel_emu.cli import scripts
from accel_emu.machine.ranks import link


def _numbered(path: Path, number: int, count: int) -> Path:
    return path.with_stem(f"{path.stem}-{number}") if count > 1 else path


def profile(
    script: scripts.Script,
    arguments: scripts.Arguments = None,
    trace: Annotated[Path | None, typer.Option(help="Save a trace for Perfetto.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Save a picture of the timeline.")] = None,
    host: Annotated[bool, typer.Option(help="Count the time of PCIe transfers.")] = True,
    backend: Annotated[
        str | None, typer.Option(help="What auto means in the script: cuda, cpu or timing.")
    ] = None,
) -> None:
    """Run a script, and estimate how long each of its contexts would take on the chips.

    Options go before the script. If the script fails, its work until then is still reported.
    """
    trace, plot = (path and path.absolute() for path in (trace, plot))  # the script may chdir
    for path in filter(None, (trace, plot)):
        if not path.parent.is_dir():
            raise typer.BadParameter(f"there is no folder {path.parent}")
    if backend:
        os.environ["ACCEL_EMU_BACKEND"] = backend
    with context.profiling_all(host) as made:
        failure = scripts.run(script, arguments or [], lambda e: f"{type(e).__name__}: {e}")
    if failure:
        link.abort(lambda: typer.echo(f"accel-emu: {failure}", err=True))
    profiles = [each for each in made if each.lines]
    for number, each in enumerate(profiles, 1):
        typer.echo(f"\nContext {number} of {len(profiles)}\n" * (len(profiles) > 1) + str(each))
        if trace:
            each.save_trace(_numbered(trace, number, len(profiles)))
        if plot:
            each.plot(_numbered(plot, number, len(profiles)))
    if not profiles:
        typer.echo("The script ran nothing on a context's engines.")
    if failure:
        typer.echo(f"accel-emu: {failure}", err=True)
        raise typer.Exit(1)
