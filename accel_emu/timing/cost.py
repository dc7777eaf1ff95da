"""What one operation takes, on each chip that it involves."""

from typing import NamedTuple

import numpy as np

from accel_emu.layout import regions
from accel_emu.layout.plan import live_boxes
from accel_emu.machine.shape import Shape


class Waste(NamedTuple):
    """Why an operation is slower than it need be."""

    finding: str  # follows its name, as in "is 256 unaligned 2-byte writes"
    remedy: str
    best: float  # its cycles after that


class Cost(NamedTuple):
    cycles: float
    chips: tuple[int, ...]
    units: tuple[str, ...]  # that it keeps busy, its own engine first
    is_joint: bool = False  # whether its chips exchange data, and so start together
    startup: float = 0  # the part of its cycles that does not grow with the data
    waste: Waste | None = None
    peak_cycles: float = 0  # that its multiplications would take a whole chip


def live_parts(shape: Shape, level: str) -> tuple[int, ...]:
    """The chips, the clusters or the slices that are not padding."""
    return tuple(np.sort(regions.listed(live_boxes(shape[level].digits))[:, 0]).tolist())


def chips_of(shape: Shape, first: int) -> tuple[int, ...]:
    return tuple(first + chip for chip in live_parts(shape, "chip"))
