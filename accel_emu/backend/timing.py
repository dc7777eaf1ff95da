"""A back end with no data, on which only the rules and the cycle model run."""

import itertools
from typing import Any, NoReturn

from accel_emu.backend.base import (
    Backend,
    BoxCommand,
    BoxMove,
    Buffer,
    Command,
    CubeCommand,
)
from accel_emu.errors import BackendError
from accel_emu.ir.cube_nodes import CubeKernel
from accel_emu.ir.program import Program
from accel_emu.layout import dtypes
from accel_emu.layout.dtypes import Array
from accel_emu.layout.plan import Plan


def _nothing(*arguments: Any) -> None:
    pass


class TimingBackend(Backend):
    name = "timing"
    gemm_dtype = dtypes.f32
    has_values = False

    def __init__(self, reason: str) -> None:
        self.reason, self._pointers = (
            f"{reason}; it holds no data",
            itertools.count(1 << 60, 1 << 60),
        )

    def allocate(self, nbytes: int) -> Buffer:
        return Buffer(None, next(self._pointers), nbytes)  # a replay tells buffers apart by these

    def from_host(self, array: Array) -> tuple[Buffer, tuple[int, ...]]:
        return self.allocate(array.nbytes), tuple(s // array.itemsize for s in array.strides)

    def _no_values(self, *arguments: Any) -> NoReturn:
        raise BackendError(
            'backend="timing" holds no values, so none can be read; '
            'leave the result on the chips, or use backend="cpu"'
        )

    to_host = expose = read = _no_values  # type: ignore[assignment]
    move_rows = gemm = synchronize = _nothing  # type: ignore[assignment]

    def holds(self, array: Any) -> bool:
        return False

    def command(self, plan: Plan, program: Program) -> Command:
        return _nothing

    def box_command(self, move: BoxMove) -> BoxCommand:
        return _nothing

    def cube_command(self, kernel: CubeKernel) -> CubeCommand:
        return _nothing
