"""Chooses and configures the hand-written kernel for a plain copy."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from accel_emu.backend.batches import Batch, contiguous
from accel_emu.backend.cuda import arguments
from accel_emu.backend.cuda.arguments import MAX_RANK, MAX_STARTS, count, divisor, loop_table
from accel_emu.backend.cuda.device import THREADS
from accel_emu.backend.cuda.nvrtc import instantiate
from accel_emu.layout.nest import Loop

_WORDS_PER_THREAD = 4
_SIDE = 32
_SHORTEST_SIDE = 8  # below this, most of a tile's threads would idle


class Copy(NamedTuple):
    source: str
    grid: tuple[int, int]
    words: bytes  # the argument, after its two pointers


def _sides(loops: tuple[Loop, ...]) -> tuple[list[Loop], list[Loop]]:
    """Disjoint loops along the source and along the destination, each innermost first."""
    chains = contiguous(loops, 1), contiguous(loops, 0)
    sides: tuple[list[Loop], list[Loop]] = [], []
    for depth in range(MAX_RANK):
        for side, chain in zip(sides, chains, strict=True):
            is_free = depth < len(chain) and not any(chain[depth] in each for each in sides)
            if is_free and len(side) == depth and count(side) < 8 * _SIDE:
                side.append(chain[depth])
    return sides


def _square(batch: Batch, x: list[Loop], y: list[Loop], bits: int) -> int:
    """The cells on a side of the square that a thread can transpose in 32-bit words."""
    pack = max(1, 32 // bits)
    numbers = [batch.alignment, x[0].extent, y[0].extent, *sum(batch.starts, ())]
    numbers += (loop.strides[0] for loop in batch.loops if loop != y[0])
    numbers += (loop.strides[1] for loop in batch.loops if loop != x[0])
    return 1 if any(number % pack for number in numbers) else pack


def _transpose(batch: Batch, x: list[Loop], y: list[Loop], bits: int) -> Iterator[Copy]:
    pack = _square(batch, x, y, bits)

    def squares(side: list[Loop], column: int) -> list[Loop]:
        first = Loop(side[0].extent // pack, (side[0].strides[column],))
        return [*(Loop(n, (s[column] // pack,)) for n, s in reversed(side[1:])), first]

    along_x, along_y = squares(x, 0), squares(y, 1)
    others = [
        Loop(n, (d // pack, s // pack)) for n, (d, s) in batch.loops if (n, (d, s)) not in x + y
    ]
    tiles = [-(-count(side) // _SIDE) for side in (along_x, along_y)]
    words = [*loop_table(along_x, 1), *loop_table(along_y, 1)]
    words += [x[0].strides[0] // pack, y[0].strides[1] // pack]
    words += [*divisor(tiles[0]), *divisor(tiles[1]), *loop_table(others, 2)]
    wide = arguments.is_wide(batch.loops)
    source = instantiate("transpose", BITS=bits * pack, PACK=pack, WIDE=wide)
    starts = [(d // pack, s // pack) for d, s in batch.starts]
    return _launches(source, tiles[0] * tiles[1] * count(others), words, starts)


def _launches(
    source: str, blocks: int, words: list[int], starts: Sequence[tuple[int, ...]]
) -> Iterator[Copy]:
    for first in range(0, len(starts), MAX_STARTS):
        some = starts[first : first + MAX_STARTS]
        table = [offset for start in some for offset in start] + [0, 0] * (MAX_STARTS - len(some))
        yield Copy(source, (blocks, len(some)), arguments.pack(words + table))


def plan_copy(batch: Batch, bits: int) -> Iterator[Copy]:
    """The launches for a batch of words that are 8 to 128 bits wide."""
    while len(batch.loops) > MAX_RANK:
        shortest = min(batch.loops[:-1], key=lambda loop: loop.extent)
        (extent, (to, source)), rest = shortest, (x for x in batch.loops if x != shortest)
        starts = tuple((d + i * to, s + i * source) for d, s in batch.starts for i in range(extent))
        batch = Batch(tuple(rest), starts, batch.alignment)
    x, y = _sides(batch.loops)
    if min(count(x), count(y)) >= _SHORTEST_SIDE:
        return _transpose(batch, x, y, bits)
    source_code = instantiate("strided_copy", BITS=bits, WIDE=arguments.is_wide(batch.loops))
    blocks = -(-count(batch.loops) // (THREADS * _WORDS_PER_THREAD))
    return _launches(source_code, blocks, loop_table(batch.loops, 2), batch.starts)
