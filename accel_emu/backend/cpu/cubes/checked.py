"""Runs a kernel under the checker, on one thread, so that a finding is the same on every run."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from accel_emu.backend.base import MapArgument
from accel_emu.backend.cache import fingerprint
from accel_emu.backend.cpu import jit
from accel_emu.backend.cpu.cubes.runner import Runner
from accel_emu.backend.cpu.cubes.workspace import Workspace
from accel_emu.backend.cubes import Grid
from accel_emu.check import routines
from accel_emu.check.instrument import Checked
from accel_emu.check.state import ROUTINES
from accel_emu.check.watch import Watch
from accel_emu.ir import llvm
from accel_emu.ir.cube_nodes import CubeKernel


@cache
def _routine(name: str) -> tuple[int, Any]:
    """Its address, and what keeps it loaded."""
    key = f"{fingerprint()} routine {name}"
    function: Any = jit.compile_holding_lock(key, lambda: (llvm.emit(routines.build(name)), b""))[0]
    return ctypes.cast(function, ctypes.c_void_p).value or 0, function


class _Launch(Runner):
    def __init__(self, compiled: Runner, on_finding: Callable[[Any], None], is_quiet: bool) -> None:
        vars(self).update(vars(compiled), _is_timed=False)
        self._on_finding, self._is_quiet = on_finding, is_quiet

    def _take(self) -> Workspace:
        space = Workspace(self._nbytes)  # its shadow must start as zeros
        space.kernel, space.is_quiet = self.kernel, self._is_quiet
        space.on_finding = partial(self._on_finding, space.memory[self._frames.areas.check :])
        return space

    def _give_back(self, space: Workspace) -> None:
        pass


class CheckedRunner:
    def __init__(self, checked: Checked, kernel: CubeKernel) -> None:
        self._compiled = Runner(kernel)
        self._routines = [_routine(x)[0] if x in checked.routines else 0 for x in ROUTINES]

    def __call__(
        self,
        grid: Grid,
        words: bytes,
        maps: Sequence[MapArgument],
        watch: Watch,
        on_finding: Callable[[Any], None],
        is_quiet: bool,
    ) -> None:
        watch.launch["routines"] = self._routines
        _Launch(self._compiled, on_finding, is_quiet)(grid, words, maps)
