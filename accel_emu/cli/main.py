"""The commands, and how their errors reach the terminal."""

import io
import sys

import typer

import accel_emu as ae
from accel_emu.backend import cache
from accel_emu.backend.cpu import workers
from accel_emu.cli import scripts
from accel_emu.cli.check import check
from accel_emu.cli.generate import generate
from accel_emu.cli.matmul import matmul
from accel_emu.cli.profile import profile
from accel_emu.machine.ranks import link

app = typer.Typer(
    help="An emulator of a multi-chip tensor accelerator.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(matmul)
app.command()(generate)
app.command(context_settings=scripts.SETTINGS)(check)
app.command(context_settings=scripts.SETTINGS)(profile)


@app.command()
def info() -> None:
    """Say which back end would run, and why."""
    backend = ae.Context().backend
    typer.echo(f"accel-emu      {ae.__version__}")
    typer.echo(f"back end       {backend.name} ({backend.reason})")
    typer.echo(f"CPU threads    {workers.available()}")
    typer.echo(f"kernel cache   {cache.directory()}")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write any character
    try:
        app(prog_name="accel-emu")
    except (ae.EmulatorError, MemoryError) as error:
        message = error.message if isinstance(error, ae.EmulatorError) else str(error)
        line = f"accel-emu: {' '.join(message.split()) or 'out of memory'}"
        link.abort(lambda: print(line, file=sys.stderr))
        sys.exit(line)
