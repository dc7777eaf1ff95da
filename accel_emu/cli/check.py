"""`accel-emu check`: runs a script on the CPU, and reports each distinct finding once."""

import json
import os
import runpy
import sys
import traceback
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

import accel_emu as ae
from accel_emu.check import findings

# Everything after the script's name is the script's.
SETTINGS = {"allow_interspersed_args": False}


def _take_stdout() -> TextIO:
    """All other output goes to stderr from now on: C code's, children's and exit handlers' too."""
    sys.stdout.flush()
    own = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    return own


def _run(script: Path, arguments: list[str]) -> str | None:
    """Gives why the script failed, if it did for a reason of its own."""
    sys.argv, sys.path[:0] = [str(script), *arguments], [str(script.resolve().parent)]
    try:
        runpy.run_path(str(script), run_name="__main__")
    except ae.EmulatorError as error:
        findings.add(error)
    except SystemExit as exit:
        return f"the script exited with {exit.code!r}" if exit.code else None
    except KeyboardInterrupt:
        return "the script was interrupted"
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != str(script):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return f"the script raised {type(error).__name__}: {error}"
    return None


def _plain(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, range):
        value = {"start": value.start, "stop": value.stop}
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    return [_plain(each) for each in value] if isinstance(value, tuple | list) else value


def check(
    script: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A Python script.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The script's own.")] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON object; the script prints to stderr.")
    ] = False,
) -> None:
    """Run a script on the CPU with every check on, and report each distinct finding once.

    Options go before the script. The status is 1 with a finding, and 2 if only the script failed.
    """
    stdout, process = _take_stdout() if as_json else None, os.getpid()
    with findings.collecting() as found:
        failure = _run(script, arguments or [])
    if os.getpid() != process:  # the script forked, and its parent reports for both
        raise typer.Exit(1 if failure else 0)
    errors = list(found.values())
    if as_json:
        listed = [{"error": type(each).__name__, **_plain(vars(each))} for each in errors]
        typer.echo(json.dumps({"findings": listed, "failure": failure}, default=str), stdout)
    else:
        for each in errors:
            typer.echo(f"{type(each).__name__}: {each}\n")
        count = f"{len(errors) or 'no'} finding{'s' * (len(errors) != 1)}"
        typer.echo(f"{count}; {failure}" if failure else count)
    raise typer.Exit(1 if errors else 2 if failure else 0)
