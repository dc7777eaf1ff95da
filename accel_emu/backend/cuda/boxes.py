"""Configures `boxes.cu`."""

from functools import lru_cache

from accel_emu.backend.base import BoxMove
from accel_emu.backend.cuda.arguments import divisor
from accel_emu.backend.cuda.nvrtc import instantiate
from accel_emu.ir import cuda
from accel_emu.ir.builder import Builder
from accel_emu.ir.nodes import Type
from accel_emu.layout.traversal import Traversal

CHUNKS_PER_THREAD = 4


@lru_cache(maxsize=1024)
def source(move: BoxMove, unit: int, wide: bool) -> str:
    walk = move.traversal
    kernel = instantiate(
        "boxes", AXES=len(walk.axes), ITEM=walk.item, UNIT=unit, STORE=move.store,
        HAS_FUNCTION=move.function is not None, WIDE=wide,
    )  # fmt: skip
    if move.function is None:
        return kernel
    b = Builder()
    pointers = b.pointer(), b.pointer()
    values = [b.load(Type("u", 8 * walk.item), pointer, 0, walk.item) for pointer in pointers]
    b.store(pointers[0], 0, move.function(*values[: 1 + move.store]), walk.item)
    return cuda.emit_function(b.kernel, "convert") + kernel


@lru_cache(maxsize=1024)
def words(move: BoxMove, unit: int) -> list[int]:
    """The argument, from `rows` on."""
    walk = move.traversal
    return [
        *divisor(walk.rows),
        *divisor(walk.row_bytes // unit),
        move.fill,
        *traversal_words(walk),
    ]


def traversal_words(walk: Traversal) -> list[int]:
    found = [walk.extent, walk.pitch, walk.origin, walk.swizzle.mask, walk.swizzle.shift]
    for size, stride, step, period in walk.axes:
        # No walk gets past its own rows, so a longer period acts as that one does.
        found += [size, stride, step, *divisor(min(period, walk.rows))]
    return found
