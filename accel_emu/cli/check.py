"""`accel-emu check`: runs a script on the CPU, and reports each distinct finding once."""

import json
import os
import sys
from typing import Annotated, Any, TextIO

import typer

from accel_emu.check import findings
from accel_emu.cli import scripts


def _take_stdout() -> TextIO:
    """All other output goes to stderr from now on: C code's, children's and exit handlers' too."""
    sys.stdout.flush()
    own = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    return own


def _plain(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, range):
        value = {"start": value.start, "stop": value.stop}
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    return [_plain(each) for each in value] if isinstance(value, tuple | list) else value


def check(
    script: scripts.Script,
    arguments: scripts.Arguments = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON object; the script prints to stderr.")
    ] = False,
) -> None:
    """Run a script on the CPU with every check on, and report each distinct finding once.

    Options go before the script. The status is 1 with a finding, and 2 if only the script failed.
    """
    stdout, process = _take_stdout() if as_json else None, os.getpid()
    with findings.collecting() as found:
        failure = scripts.run(script, arguments or [], findings.add)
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
