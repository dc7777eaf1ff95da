"""The options that the commands which run workloads share."""

from typing import Annotated, TypeAlias

import typer

Backend: TypeAlias = Annotated[
    str, typer.Option(help="auto, cuda, cpu, or timing to profile alone.")
]
Profile: TypeAlias = Annotated[bool, typer.Option("--profile", help="Estimate the chips' time.")]
Mpi: TypeAlias = Annotated[
    bool, typer.Option("--mpi", help="Share the chips among the ranks that mpiexec starts.")
]
