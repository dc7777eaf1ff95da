"""Packs the structs of cuda_kernels/loops.cuh, as lists of 64-bit words."""

import math
import struct
from collections.abc import Iterable, Sequence

from accel_emu.layout.nest import Loop

MAX_RANK = 8
MAX_STARTS = 64
WIDE_FROM = 2**31 - 2**12  # leaves room for the threads past the end of the last block


def pack(words: Sequence[int]) -> bytes:
    return struct.pack(f"{len(words)}q", *words)


def divisor(value: int) -> list[int]:
    shift = (value - 1).bit_length()
    return [value, ((1 << shift) - value << 32) // value + 1, shift]


def count(loops: Iterable[Loop]) -> int:
    return math.prod(loop.extent for loop in loops)


def loop_table(loops: Sequence[Loop], columns: int) -> list[int]:
    """`loops` run outermost first, as in a nest."""
    words = [len(loops), count(loops)]
    for extent, strides in reversed(loops):
        words += [*divisor(extent), *strides]
    return words + [0] * ((MAX_RANK - len(loops)) * (3 + columns))


def is_wide(loops: Sequence[Loop]) -> bool:
    reach = sum((extent - 1) * max(map(abs, strides)) for extent, strides in loops)
    return max(reach, count(loops)) >= WIDE_FROM
