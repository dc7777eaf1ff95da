"""A launch's cube count and cube dim, within an H100's limits."""

import math
import operator
import struct
from functools import lru_cache
from typing import Any, NamedTuple

from accel_emu.backend.cubes import Dim, Grid
from accel_emu.cube.positions import MOST_COUNTS
from accel_emu.cube.signatures import NARROW
from accel_emu.errors import ArgumentError, CapacityError

MOST_UNITS = 1024
_MOST_DIM = 1024, 1024, 64


class Shape(NamedTuple):
    grid: Grid
    dim: Dim
    is_wide: bool
    words: bytes  # of chip 0


def _three(given: Any, name: str, least: int, limits: Dim) -> Dim:
    try:
        sizes = [operator.index(each) for each in (given if hasattr(given, "__len__") else [given])]
    except TypeError:
        sizes = []
    if not 1 <= len(sizes) <= 3 or min(sizes) < least:
        raise ArgumentError(
            f"the {name} must be 1 to 3 integers of at least {least}, not {given!r}"
        )
    x, y, z, *_ = *sizes, 1, 1
    for axis, size, most in zip("xyz", sizes, limits, strict=False):
        if size > most:
            raise CapacityError(
                f"the {name} is {size:,} along {axis}, but the limit is {most:,}",
                needed=size,
                capacity=most,
            )
    return x, y, z


def words(counts: Dim, chip: int) -> bytes:
    return struct.pack("4q", *counts, chip)


def _shape(count: Any, dim: Any) -> Shape:
    counts, sizes = (
        _three(count, "cube count", 0, MOST_COUNTS),
        _three(dim, "cube dim", 1, _MOST_DIM),
    )
    cubes, units = math.prod(counts), math.prod(sizes)
    if units > MOST_UNITS:
        raise CapacityError(
            f"a cube of {sizes} has {units:,} units, but the limit is {MOST_UNITS:,}; "
            "use more cubes",
            needed=units,
            capacity=MOST_UNITS,
        )
    if cubes * units >= 2**62:
        raise CapacityError(
            f"a launch has fewer than 2**62 units, not {cubes * units:,}",
            needed=cubes * units,
            capacity=2**62 - 1,
        )
    return Shape(Grid(counts, cubes, None), sizes, cubes * units >= NARROW, words(counts, 0))


_remembered = lru_cache(maxsize=1024)(_shape)


def shape(count: Any, dim: Any) -> Shape:
    try:
        return _remembered(count, dim)
    except TypeError:  # lists cannot be keys
        return _shape(count, dim)
