"""Launches a cube kernel, waits for it, and raises what it reported. See cuda_kernels/cube.cuh."""

import os
import sys
import threading
from collections.abc import Callable, Sequence

import numpy as np

from accel_emu.backend import cubes
from accel_emu.backend.base import Buffer, MapArgument
from accel_emu.backend.cubes import Grid, Waiter
from accel_emu.backend.cuda import boxes
from accel_emu.backend.cuda.arguments import pack
from accel_emu.backend.cuda.device import Device
from accel_emu.backend.cuda.tensor_maps import DESCRIPTOR_BYTES
from accel_emu.errors import ArgumentError, BackendError
from accel_emu.ir import cuda_cube
from accel_emu.ir.cube_nodes import MOST_FACTS, CubeKernel

_FAULT = 1
_REPORT_WORDS, _WAITER_WORDS, _PRINT_WORDS = 4 + MOST_FACTS, 6, 1 << 20
_MOST_BLOCKS, _MOST_SPILLED_BLOCKS = 2**31 - 1, 1024
_PATIENCE = "ACCEL_EMU_DEADLOCK_SECONDS"


def source(kernel: CubeKernel, has_tma: bool, is_spilled: bool = False) -> str:
    forms = (
        f"#define HARDWARE {int(has_tma and not is_spilled)}\n#define SPILLED {int(is_spilled)}\n"
    )
    return forms + cuda_cube.emit(kernel)


def _patience() -> int:
    text = os.environ.get(_PATIENCE) or "10"
    if not text.replace(".", "", 1).isdecimal() or not 0 < float(text) < 1e9:
        raise ArgumentError(f"{_PATIENCE} must be a positive number of seconds, not {text!r}")
    return int(float(text) * 1e9)


class CubeLauncher:
    def __init__(self, device: Device, zeros: Callable[[int], Buffer], kernel: CubeKernel) -> None:
        self._device, self._zeros, self._kernel = device, zeros, kernel
        self._room = cuda_cube.room_bytes(kernel)
        self._is_spilled = self._room > device.shared_bytes
        self._is_hardware = device.has_tma and not self._is_spilled
        text = source(kernel, device.has_tma, self._is_spilled)
        self._launch = device.compile(text, kernel.units, 0 if self._is_spilled else self._room)
        self._lock = threading.Lock()
        self._clean: tuple[Buffer, Buffer] | None = None  # a report and waiters, all zero

    def _map(self, map: MapArgument) -> bytes:
        encoded = self._device.encode(map.driver, map.address) if self._is_hardware else b""
        words = [map.address, map.move.fill, *boxes.traversal_words(map.move.traversal)]
        whole = encoded.ljust(DESCRIPTOR_BYTES, b"\0") + pack(words)
        return whole + bytes(-len(whole) % 64)

    def __call__(self, grid: Grid, words: bytes, maps: Sequence[MapArgument]) -> None:
        device, kernel = self._device, self._kernel
        head, wave = (
            b"".join(map(self._map, maps)),
            _MOST_SPILLED_BLOCKS if self._is_spilled else _MOST_BLOCKS,
        )
        spill = device.allocate(self._room * min(wave, grid.cubes)) if self._is_spilled else None
        prints = self._zeros(_PRINT_WORDS) if kernel.texts else None
        with self._lock:
            report, waiters = self._clean or (
                self._zeros(_REPORT_WORDS),
                self._zeros(_WAITER_WORDS * kernel.units),
            )
            self._clean = None
            pointers = [each.pointer if each else 0 for each in (report, waiters, prints, spill)]
            with device.stoppable(report):
                for first in range(0, grid.cubes, wave):
                    argument = head + pack([*pointers, _PRINT_WORDS, first, _patience()]) + words
                    padding = bytes(-len(argument) % 64 if maps else 0)
                    self._launch(min(wave, grid.cubes - first), 1, argument + padding)
            ending, printed, number, unit, *facts = device.download(report).view(np.int64).tolist()
            if not ending and not printed:
                self._clean = report, waiters
        if prints and printed:
            self._print(device.download(prints).view(np.uint64)[:printed].tolist())
        if ending % 4 == _FAULT:
            raise cubes.fault(kernel, grid, number, ending // 4, unit, facts)
        if ending:
            raise cubes.deadlock(grid, ending // 4, self._waiters(waiters))
        if printed > _PRINT_WORDS:
            raise BackendError(
                f"{kernel.name} printed more than the {8 * _PRINT_WORDS >> 20} MiB that a launch "
                "keeps, so lines are missing; print from fewer units"
            )

    def _print(self, words: list[int]) -> None:
        lines, at = [], 0
        while at < len(words) and words[at]:
            text = self._kernel.texts[words[at] - 1]
            lines.append(
                (words[at + 1], words[at + 2], text.render(words[at + 3 : at + 3 + text.values]))
            )
            at += 3 + text.values
        sys.stdout.write("".join(line for *_, line in sorted(lines, key=lambda each: each[:2])))

    def _waiters(self, table: Buffer) -> list[Waiter]:
        rows = self._device.download(table).view(np.int64).reshape(-1, _WAITER_WORDS).tolist()
        return [
            Waiter((unit,), self._kernel.places[place - 1], "atomic")
            if barrier < 0
            else Waiter(
                (unit,),
                self._kernel.places[place - 1],
                "barrier",
                str(self._kernel.barriers[barrier]),
                *state,
            )
            for unit, (place, barrier, *state) in enumerate(rows)
            if place
        ]
