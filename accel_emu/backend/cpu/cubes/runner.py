"""Compiles a cube kernel, and runs its grid on the cores."""

import ctypes
import json
import struct
import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from accel_emu.backend import cubes
from accel_emu.backend.base import BoxMove, MapArgument
from accel_emu.backend.cache import fingerprint
from accel_emu.backend.cpu import boxes, jit, workers
from accel_emu.backend.cpu.cubes import scheduler, workspace
from accel_emu.backend.cpu.cubes.copies import MAP_WORDS
from accel_emu.backend.cpu.cubes.coroutines import Slot
from accel_emu.backend.cpu.cubes.records import CONTROL, Areas, Outcome
from accel_emu.backend.cpu.cubes.scheduler import Frames
from accel_emu.backend.cpu.cubes.strands import Strands
from accel_emu.backend.cpu.cubes.workspace import Workspace
from accel_emu.backend.cubes import Grid
from accel_emu.ir import cube_nodes, llvm, walk
from accel_emu.ir.cube_nodes import SHARED, CubeKernel

_Call = Callable[[Workspace, int], None]
_Control, (_NEXT, _STOP, _FINISHED) = ctypes.c_int64 * (CONTROL.itemsize // 8), range(3)
_HEAD = struct.Struct("8q")
_WORTH_THREADS = 80e-6  # seconds
_CLAIMS_PER_THREAD = 16
# An H100 has this many multiprocessors, each of which holds so many cubes, units and bytes.
_MULTIPROCESSORS, _MOST_CUBES, _MOST_UNITS, _MOST_SHARED = 132, 32, 2048, 228 << 10


def llvm_ir(kernel: CubeKernel) -> str:
    return llvm.emit(scheduler.build(kernel)[0])


def _compile(kernel: CubeKernel) -> tuple[jit.Compiled, Frames]:
    def build() -> tuple[str, bytes]:
        plain, frames = scheduler.build(kernel)
        return llvm.emit(plain), json.dumps(frames).encode()

    key = f"{fingerprint()} {len(kernel.barriers)} {kernel}"
    function, notes = jit.compile_holding_lock(key, build)
    areas, frame_bytes, slots, places = json.loads(notes)
    return function, Frames(
        Areas(*areas), frame_bytes, [[Slot(*s) for s in x] for x in slots], places
    )


@lru_cache(maxsize=1024)
def _map_block(move: BoxMove, address: int) -> tuple[bytes, Any]:
    """The block that `copies.py` reads, and the box kernel that it points to."""
    variant, own, parts, _ = boxes.configure(move, move.unit(address), False, False)
    function = boxes.compiled(variant)
    entry = ctypes.cast(function, ctypes.c_void_p).value  # type: ignore[arg-type]
    words = [entry, 0, parts, address, 0, 0, 1, 0, 0, *own]
    return struct.pack(f"{len(words)}q", *words).ljust(8 + 8 * MAP_WORDS, b"\0"), function


def most_resident(kernel: CubeKernel) -> int:
    by_memory = _MOST_SHARED // (kernel.shared_bytes + 1024)
    by_units = _MOST_UNITS // (kernel.planes * cube_nodes.PLANE_DIM)
    return _MULTIPROCESSORS * max(1, min(_MOST_CUBES, by_units, by_memory))


class Runner:
    def __init__(self, kernel: CubeKernel) -> None:
        self.kernel = kernel
        self._function, self._frames = _compile(kernel)
        self._nbytes = self._frames.nbytes
        statements = walk.flatten(kernel.body)
        self._cubes_interact = any(
            isinstance(each, cube_nodes.Spin) for each in statements
        ) and any(
            isinstance(each, cube_nodes.Update) and each.memory != SHARED for each in statements
        )
        self._seconds_per_cube = 0.0 if kernel.texts else 1.0  # a guess, until it has run
        self._is_timed = not kernel.texts  # lines are printed in the order of the cubes

    def __call__(self, grid: Grid, words: bytes, maps: Sequence[MapArgument]) -> None:
        if maps:
            blocks = [_map_block(each.move, each.address) for each in maps]
            addresses = (np.frombuffer(block, "u1").ctypes.data for block, _ in blocks)
            words += struct.pack(f"{len(maps)}q", *addresses)
        count = grid.cubes
        if self._cubes_interact:
            return self._run_together(grid, words)
        if count == 1 or not self._is_timed:
            return self._run_alone(grid, words)
        started = time.perf_counter()
        if count * self._seconds_per_cube < _WORTH_THREADS or (threads := workers.available()) == 1:
            self._run_alone(grid, words)
        else:
            self._run_in_threads(grid, words, min(threads, count))
        self._seconds_per_cube = (time.perf_counter() - started) / count

    def _take(self) -> Workspace:
        space = workspace.take(self._nbytes)
        space.kernel = self.kernel
        return space

    def _give_back(self, space: Workspace) -> None:
        workspace.give_back(space)

    def _run_alone(self, grid: Grid, words: bytes) -> None:
        space, count = self._take(), grid.cubes
        self._function(_HEAD.pack(0, 1, space.address, space.own_control, 0, count, 0, 0) + words)
        if space.words[0]:
            self._see_through(grid, space, self._caller(space.own_control, 0, 0, words))
        self._give_back(space)

    def _caller(self, control: int, total: int, chunk: int, words: bytes) -> _Call:
        """A call that starts to claim cubes, or with -1 goes on."""
        return lambda space, first: self._function(
            _HEAD.pack(0, 1, space.address, control, first, 0, total, chunk) + words
        )

    def _run_in_threads(self, grid: Grid, words: bytes, threads: int) -> None:
        control, errors = _Control(), []
        chunk = max(1, grid.cubes // (threads * _CLAIMS_PER_THREAD))
        call = self._caller(ctypes.addressof(control), grid.cubes, chunk, words)

        def task() -> None:
            space = self._take()
            try:
                call(space, 0)
                if not space.words[0] or self._see_through(grid, space, call):
                    self._give_back(space)
            except BaseException as error:
                control[_STOP] = 1
                errors.append(
                    (int(space.header["cube"]) if isinstance(error, Exception) else -1, error)
                )

        def stop() -> None:
            control[_STOP] = 1

        claims = -(-grid.cubes // chunk)
        workers.share(task, threads, lambda: control[_FINISHED] == claims, stop)
        if errors:
            raise min(errors, key=lambda each: each[0])[1]

    def _see_through(self, grid: Grid, space: Workspace, call: _Call) -> bool:
        """Goes on until the cubes end, which gives True, or until only another cube could help."""
        strands, header = self._strands(space), space.header
        while header["outcome"] == Outcome.STUCK:
            if not strands.rearrange():
                if strands.spins and self._cubes_interact:
                    break
                if not header["is_restless"] and not strands.stop_converging():
                    raise cubes.deadlock(grid, int(header["cube"]), strands.waiters())
            call(space, -1)
        if header["outcome"] == Outcome.FAULT:
            number, cube, unit = (int(header[name]) for name in ("number", "cube", "unit"))
            raise cubes.fault(self.kernel, grid, number, cube, unit, header["facts"].tolist())
        return bool(header["outcome"] == Outcome.FINISHED)

    def _strands(self, space: Workspace) -> Strands:
        return Strands(self.kernel, self._frames, space.memory)

    def _run_together(self, grid: Grid, words: bytes) -> None:
        """Cubes that may wait for each other take turns, as many as a GPU would hold at once."""
        control, most = _Control(), most_resident(self.kernel)
        call = self._caller(ctypes.addressof(control), grid.cubes, 1, words)
        stalled: list[Workspace] = []
        while stalled or control[_NEXT] < grid.cubes:
            waiting = max(0, grid.cubes - control[_NEXT])
            fresh = min(max(1, len(stalled)), most - len(stalled), waiting)
            turns = [(space, -1) for space in stalled] + [(self._take(), 0) for _ in range(fresh)]
            stalled, moved = [], False
            for space, first in turns:
                call(space, first)
                is_idle = space.words[0] == Outcome.STUCK and not space.header["progressed"]
                moved |= not is_idle
                if is_idle or not self._see_through(grid, space, call):
                    stalled.append(space)
                else:
                    self._give_back(space)
            if not moved and not sum(self._strands(space).stop_converging() for space in stalled):
                space = min(stalled, key=lambda each: int(each.header["cube"]))
                advice = (
                    f"{waiting:,} more cubes cannot start until one ends, since an H100 holds only "
                    f"{most:,} of these at once; launch no more than that"
                )
                cube, waiters = int(space.header["cube"]), self._strands(space).waiters()
                raise cubes.deadlock(grid, cube, waiters, advice if waiting else "")
