"""What the option `--mpi` does."""

import os
from typing import Any

import accel_emu as ae
from accel_emu.machine.ranks.link import link_of


def world(mpi: bool) -> Any:
    """The communicator, if one is asked for. Only rank 0 keeps its stdout."""
    if not mpi:
        return None
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ae.BackendError(
            f"--mpi needs accel-emu's extra `mpi`, and an MPI library ({error})"
        ) from None
    link_of(MPI.COMM_WORLD)  # so that any error from here on ends the job
    if MPI.COMM_WORLD.rank:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    return MPI.COMM_WORLD
