"""Configures the kernels of a gather or scatter."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from accel_emu.backend import rows
from accel_emu.backend.base import RowMove
from accel_emu.backend.batches import Batch
from accel_emu.backend.cuda import arguments
from accel_emu.backend.cuda.arguments import MAX_RANK, count, divisor, loop_table
from accel_emu.backend.cuda.device import THREADS
from accel_emu.backend.cuda.nvrtc import instantiate
from accel_emu.backend.rows import ROWS, TABLE
from accel_emu.layout.nest import Loop, Nest


class RowLaunch(NamedTuple):
    """Both kernels of one nest. They take the same argument, `Arguments` in rows.cuh."""

    check: str
    check_blocks: int
    move: str
    move_blocks: int
    starts: tuple[int, ...]
    words: list[int]  # from `row_stride` on


class RowLaunches(NamedTuple):
    launches: list[RowLaunch]
    word: int  # cells in one of the kernels' words
    claims: int  # the length of a scatter's table of claims


def _shallow(nest: Nest) -> Iterator[Nest]:
    if len(nest.loops) <= MAX_RANK:
        yield nest
        return
    index = min(range(len(nest.loops)), key=lambda i: nest.loops[i].extent)
    for step in range(nest.loops[index].extent):
        yield from _shallow(nest.narrow(index, step, step + 1))


@lru_cache(maxsize=1024)
def configure(move: RowMove, alignment: int) -> RowLaunches:
    nests = [part for nest in move.plan.nests for part in _shallow(nest)]
    parts = [(nest, *rows.separate(nest, move.scatter)) for nest in nests]
    steps = [loop.strides for _, across, _ in parts for loop in across]
    alignment = math.gcd(alignment, rows.alignment(move))
    runs = [Batch(within, ((0, 0),), alignment) for _, _, within in parts]
    word = min(run.in_words(128 // move.bits)[1] for run in runs)
    # Rows that start in different places are at least this far apart.
    claim_stride = max(1, math.gcd(move.row_stride, *(each[TABLE] for each in steps)) // word)

    def in_words(values: tuple[int, ...]) -> tuple[int, ...]:
        return (values[ROWS] // word, values[TABLE] // word, *values[TABLE + 1 :])

    launches = []
    for (nest, across, _), run in zip(parts, runs, strict=True):
        outer = [Loop(extent, in_words(strides)) for extent, strides in across]
        inner = run.in_words(word)[0].loops
        wide = arguments.is_wide([*outer, *inner])
        # No i32 reaches a greater divisor, so the kernels may divide in 32 bits.
        words = [move.row_stride // word, claim_stride, move.table_rows, min(move.divisor, 2**31)]
        words += [*loop_table(outer, 4), *divisor(count(inner)), *loop_table(inner, 2)]
        launches.append(
            RowLaunch(
                instantiate("check_rows", WIDE=wide),
                -(-count(outer) // THREADS),
                instantiate("move_rows", BITS=move.bits * word, SCATTER=move.scatter, WIDE=wide),
                -(-count(outer) * count(inner) // THREADS),
                in_words(nest.offsets),
                words,
            )
        )
    last = max(nest.last(TABLE) for nest in nests) + (move.table_rows - 1) * move.row_stride
    return RowLaunches(launches, word, last // word // claim_stride + 1)
