"""Runs a user's script as Python would."""

import runpy
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeAlias

import typer

import accel_emu as ae

# Everything after the script's name is the script's.
SETTINGS = {"allow_interspersed_args": False}
Script: TypeAlias = Annotated[
    Path, typer.Argument(exists=True, dir_okay=False, help="A Python script.")
]
Arguments: TypeAlias = Annotated[list[str] | None, typer.Argument(help="The script's own.")]


def run(
    script: Path, arguments: list[str], on_error: Callable[[ae.EmulatorError], str | None]
) -> str | None:
    """Gives why the script failed, if it did. `on_error` says that for the emulator's errors."""
    sys.argv, sys.path[:0] = [str(script), *arguments], [str(script.resolve().parent)]
    try:
        runpy.run_path(str(script), run_name="__main__")
    except ae.EmulatorError as error:
        return on_error(error)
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
