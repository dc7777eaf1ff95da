"""Checks the coordinates of TMA copies, and turns them into a table of boxes."""

import math
import operator
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from accel_emu.backend.base import Backend
from accel_emu.errors import ArgumentError, HardwareRuleError, OutOfBoundsError
from accel_emu.layout.dtypes import Array
from accel_emu.layout.traced import refuse_where
from accel_emu.layout.traversal import CHUNK, Start, box_table
from accel_emu.machine.arrays import as_numpy
from accel_emu.tiles.descriptor import CORNER_BITS, Descriptor, refusal
from accel_emu.tiles.mover import Boxes


def integers(values: Any, name: str) -> Array:
    """An i64 array of values that each fit an i32."""
    array = as_numpy(values)
    if array.dtype.kind == "f" and isinstance(values, list | tuple):
        array = np.array(values, object)  # NumPy reads integers from 2**63 on as floats
    is_huge = array.dtype == object and all(isinstance(each, int) for each in array.flat)
    if array.size and array.dtype.kind not in "iu" and not is_huge:
        raise ArgumentError(f"{name} must be integers, not {as_numpy(values).dtype}")
    if array.size and not -(2**31) <= array.min() <= array.max() < 2**31:
        worst = max(int(array.min()), int(array.max()), key=abs)
        raise OutOfBoundsError(f"{name} must fit 32 bits with a sign, but one is {worst}")
    return array.astype(np.int64, copy=False)


def _shaped(values: Any, name: str, leading: Sequence[str], rank: int) -> Array:
    """An array with the named dimensions, and then `rank` entries."""
    array = integers(values, name)
    if array.size == 0 and array.ndim == len(leading):
        return array.reshape(*array.shape, rank)
    if array.ndim != len(leading) + 1 or array.shape[-1] != rank:
        raise ArgumentError(
            f"{name} must have shape [{', '.join(leading)}, {rank}], not {list(array.shape)}"
        )
    return array


def read(
    descriptor: Descriptor, coords: Any, offsets: Any, leading: Sequence[str]
) -> tuple[Array, Array]:
    """The coordinates and the im2col offsets, with the same leading dimensions."""
    coords = _shaped(coords, "coords", leading, len(descriptor.shape))
    shape = (*coords.shape[:-1], len(descriptor.corners))
    if offsets is None:
        return coords, np.zeros(shape, np.int64)
    if not descriptor.corners:
        raise ArgumentError("only an im2col map takes offsets")
    offsets = _shaped(offsets, "offsets", leading, shape[-1])
    return coords, spread(offsets, shape, "offsets")


def spread(array: Array, shape: tuple[int, ...], name: str) -> Array:
    try:
        return array if array.shape == shape else np.broadcast_to(array, shape)
    except ValueError:
        raise ArgumentError(
            f"{name} must have shape {list(shape)}, or broadcast to it, not {list(array.shape)}"
        ) from None


def _any(tests: Iterable[Any]) -> Any:
    return reduce(operator.or_, tests, False)


def _check_columns(descriptor: Descriptor, coords: Sequence[Any], store: bool) -> None:
    walk = descriptor.walk
    column, group = coords[-1] * walk.item, CHUNK // walk.item
    refuse_where(
        column & CHUNK - 1 != 0,
        lambda *box: HardwareRuleError(
            f"the box at {[*box]} starts {box[-1] * walk.item} bytes into a row, but the start "
            f"must be a multiple of {CHUNK} bytes; {box[-1] // group * group} would do",
            box=[*box],
        ),
        *coords,
    )

    def at_risk(extent: int, *box: int) -> Exception:
        end, width = extent + -extent % CHUNK, extent // walk.item
        return HardwareRuleError(
            f"the store at {[*box]} crosses the end of rows of {extent} bytes; the TMA "
            f"clips in units of {CHUNK}, so it would also overwrite bytes {extent} to "
            f"{end - 1} (columns {width} to {end // walk.item - 1}); make the tensor "
            f"{end // walk.item} wide",
            box=[*box],
            at_risk=range(extent, end),
        )

    if store and (is_ragged := walk.extent % CHUNK != 0) is not False:
        crosses = is_ragged & (column < walk.extent) & (column + walk.row_bytes > walk.extent)
        # A column may wrap back into the tensor, but never to an earlier image.
        outer = walk.axes if descriptor.tile_size else walk.axes[:1]
        for axis, start in zip(outer, coords[:-1], strict=False):
            crosses &= start < axis.size
        refuse_where(crosses, at_risk, walk.extent, *coords)


def _check_im2col(
    descriptor: Descriptor, coords: Sequence[Any], offsets: Sequence[Any], store: bool
) -> None:
    top = (1 << CORNER_BITS[len(descriptor.shape)]) - 1
    limit, mend = f"the TMA takes 0 to {top}", "move the corners instead"
    refuse_where(
        _any((each < 0) | (each > top) for each in offsets),
        lambda *offset: refusal("an entry of offsets", [*offset], limit, mend),
        *offsets,
    )
    for index, (lower, upper) in enumerate(descriptor.corners):
        if store and (lower < 0 or upper > 0):
            name, value = ("lower", lower) if lower < 0 else ("upper", upper)
            inside = "a store needs a bounding box inside the tensor"
            raise refusal(f"{name}_corner[{index}]", value, inside, "0 would do")
        axis = descriptor.spatial[index]
        last = descriptor.shape[axis] - 1 + upper
        refuse_where(
            (coords[axis] < lower) | (coords[axis] > last),
            lambda axis, lower, last, *box: HardwareRuleError(
                f"the column at {[*box]} starts outside the bounding box: coordinate {axis} must "
                f"be {lower} to {last}",
                box=[*box],
            ),
            axis,
            lower,
            last,
            *coords,
        )


def checked_box(
    descriptor: Descriptor, coords: Sequence[Any], offsets: Sequence[Any], store: bool
) -> tuple[Any, list[Start]]:
    """A box's column and starts. Each coordinate is an array with one for each box, or traced."""
    walk, is_interleaved = descriptor.walk, descriptor.options.interleave
    if store:
        refuse_where(
            _any(each < 0 for each in coords),
            lambda *box: HardwareRuleError(
                f"the store at {[*box]} has a negative coordinate, which only a load may have",
                box=[*box],
            ),
            *coords,
        )
    if descriptor.corners:
        _check_im2col(descriptor, coords, offsets, store)
    if not is_interleaved:
        _check_columns(descriptor, coords, store)

    along = list(coords if is_interleaved else coords[:-1]) or [0]
    starts = [Start(at, axis.period, at) for at, axis in zip(along, walk.axes, strict=True)]
    for axis, (lower, upper), shift in zip(
        descriptor.spatial, descriptor.corners, offsets, strict=True
    ):
        size, _, step, _ = walk.axes[axis]
        first = (size - 1 + upper - along[axis]) // step + 1
        starts[axis] = Start(along[axis] + shift, first, lower + shift)
    return coords[-1] * (0 if is_interleaved else walk.item), starts


def boxes(
    backend: Backend,
    descriptor: Descriptor,
    coords: Array,
    offsets: Array,
    staged: Array,
    store: bool,
) -> Boxes:
    """`coords` is [box, rank], `offsets` is [box, spatial] and `staged` is each box's offset."""
    table = box_table(staged, *checked_box(descriptor, list(coords.T), list(offsets.T), store))
    return Boxes(backend, table, _footprints(descriptor, coords) if store else None)


def _footprints(descriptor: Descriptor, coords: Array) -> tuple[Array, list[int]]:
    """The corners and the extents of rectangles that overlap wherever the stored boxes do."""
    walk, is_interleaved = descriptor.walk, descriptor.options.interleave
    width = [] if is_interleaved else [walk.row_bytes // walk.item]
    if descriptor.tile_size:
        reaches = [(axis.period - 1) * axis.step + 1 for axis in walk.axes]
        return coords, (reaches + width)[-coords.shape[1] :]
    # A column is an interval of pixels, counted through the bounding boxes of all the images.
    pixel, volume = coords[:, 0], 1
    for axis, (lower, upper) in zip(descriptor.spatial, descriptor.corners, strict=True):
        size = descriptor.shape[axis] + upper - lower
        pixel, volume = pixel * size + coords[:, axis] - lower, volume * size
    steps = math.prod(axis.step for axis in walk.axes)
    reach = walk.rows if steps == 1 else (walk.rows + 2 * volume) * steps
    return np.stack([pixel, coords[:, 1 if is_interleaved else -1]], 1), [reach, *(width or [1])]


def together(arrays: Sequence[Array], name: str) -> tuple[Array, ...]:
    try:
        return tuple(np.broadcast_arrays(*arrays))
    except ValueError:
        shapes = " and ".join(str(array.shape) for array in arrays)
        raise ArgumentError(f"{name} have shapes {shapes}, which do not broadcast") from None
