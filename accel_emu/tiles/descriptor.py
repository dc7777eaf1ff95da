"""A TMA descriptor: the limits that the driver checks, and the walk that it describes.

Dimensions run outermost first, as in NumPy. The driver's own arrays run the other way.
"""

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from accel_emu.errors import ArgumentError, HardwareRuleError
from accel_emu.layout import dtypes
from accel_emu.layout.dtypes import NAMES, DType
from accel_emu.layout.swizzle import SwizzleMode
from accel_emu.layout.traversal import CHUNK, RowAxis, Traversal
from accel_emu.machine.machine import integer

_MOST_RANK, _MOST_EXTENT, _MOST_STRIDE = 5, 2**32, 2**40
_MOST_BOX, _MOST_STEP, _MOST_PIXELS, _MOST_BOX_BYTES = 256, 8, 1024, 2**30
CORNER_BITS = {3: 16, 4: 8, 5: 5}  # by rank
_NAN_FILL = 0x7FF77FF77FF77FF7
_FLOATS = (dtypes.f16, dtypes.bf16, dtypes.f32, dtypes.f64)


class TensorMapInterleave(enum.Enum):
    """The bytes of channels that a tensor keeps together, as in NC/8HWC8."""

    NONE = 0
    B16 = 16
    B32 = 32


class Options(NamedTuple):
    """What both kinds of map take."""

    swizzle: SwizzleMode
    elem_stride: tuple[int, ...]
    interleave: int  # bytes, or 0
    nan_fill: bool
    tf32: bool


class Descriptor(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]  # with an interleave, the last dimension counts slices
    options: Options
    walk: Traversal
    tile_size: tuple[int, ...] = ()  # tiled maps only
    corners: tuple[tuple[int, int], ...] = ()  # im2col maps only: lower and upper, by dimension

    @property
    def fill(self) -> int:
        return _NAN_FILL if self.options.nan_fill else 0

    @property
    def spatial(self) -> range:
        """The dimensions that an im2col map's corners and offsets belong to."""
        first = 2 if self.options.interleave else 1
        return range(first, first + len(self.corners))


def refusal(field: str, value: object, limit: str, mend: str) -> HardwareRuleError:
    return HardwareRuleError(f"{field} is {value}, but {limit}; {mend}", field=field, value=value)


def _in_range(field: str, value: int, least: int, most: int) -> None:
    if not least <= value <= most:
        nearest = max(least, min(most, value))
        raise refusal(field, value, f"the TMA takes {least} to {most}", f"{nearest} would do")


def _entries(field: str, values: Any, count: int, each: str) -> tuple[int, ...]:
    try:
        numbers = tuple(integer(value, f"each entry of {field}") for value in values)
    except TypeError:
        raise ArgumentError(f"{field} must be a sequence of integers, not {values!r}") from None
    if len(numbers) != count:
        raise refusal(field, numbers, f"it takes one entry for each {each}", f"give {count}")
    return numbers


def _all_in_range(field: str, numbers: tuple[int, ...], least: int, most: int) -> None:
    for index, number in enumerate(numbers):
        _in_range(f"{field}[{index}]", number, least, most)


def read_options(
    dtype: DType,
    rank: int,
    swizzle: Any,
    elem_stride: Any,
    interleave: Any,
    nan_fill: Any,
    tf32: Any,
) -> Options:
    try:
        mode = SwizzleMode(SwizzleMode.NONE if swizzle is None else swizzle)
        slice_bytes = TensorMapInterleave(interleave or 0).value
    except ValueError as error:
        raise ArgumentError(f"{error}; use a member of that enum of accel_emu") from None
    given = (1,) * rank if elem_stride is None else elem_stride
    steps = _entries("elem_stride", given, rank, "dimension")
    _all_in_range("elem_stride", steps, 1, _MOST_STEP)
    if steps and steps[-1] != 1 and not slice_bytes:
        limit = "without an interleave the innermost dimension cannot be strided"
        raise refusal(f"elem_stride[{rank - 1}]", steps[-1], limit, "use 1")
    if slice_bytes == 32 and mode is not SwizzleMode.B32:
        raise refusal("swizzle", mode, "a 32-byte interleave needs its own", "use SwizzleMode.B32")
    if nan_fill and dtype not in _FLOATS:
        limit = f"only f16, bf16, f32 and f64 can be filled with NaN, not {NAMES[dtype]}"
        raise refusal("nan_fill", True, limit, "use False, which fills with zeros")
    if tf32 and dtype != dtypes.f32:
        raise refusal(
            "tf32", True, f"only f32 can be rounded to it, not {NAMES[dtype]}", "use False"
        )
    return Options(mode, steps, slice_bytes, bool(nan_fill), bool(tf32))


def _used(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """Libraries give a dimension of size 1 any stride, and a descriptor could state another."""
    return [stride * (size > 1) for size, stride in zip(shape, strides, strict=True)]


def check_tensor(
    dtype: DType,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    base: int,
    options: Options,
    least_rank: int,
) -> tuple[int, ...]:
    """Gives the shape that the driver would be told. `base` and `strides` count bytes."""
    rank, size, alignment = len(shape), dtype.itemsize, options.interleave or CHUNK
    least_rank = 3 if options.interleave else least_rank
    if not least_rank <= rank <= _MOST_RANK:
        limit = f"this kind of map takes {least_rank} to {_MOST_RANK} dimensions"
        raise refusal("the tensor's rank", rank, limit, "reshape it")
    for axis, extent in enumerate(shape):
        _in_range(f"the tensor's shape[{axis}]", extent, 1, _MOST_EXTENT)
    if shape[-1] > 1 and strides[-1] != size:
        limit = f"its elements must follow each other, {size} bytes apart"
        raise refusal(
            f"the byte stride of dimension {rank - 1}", strides[-1], limit, "make it C-contiguous"
        )
    for axis in reversed(range(rank - 1)):
        field, stride = f"the byte stride of dimension {axis}", _used(shape, strides)[axis]
        if not 0 <= stride < _MOST_STRIDE:
            raise refusal(field, stride, "the TMA takes 0 to 2**40 - 1", "make it C-contiguous")
        if stride % alignment:
            padded = (stride + -stride % alignment) // size
            mend = f"pad the {'rows' if axis == rank - 2 else 'planes'} to {padded} elements"
            raise refusal(field, stride, f"it must be a multiple of {alignment}", mend)
    if excess := base % alignment:
        limit = f"it must be a multiple of {alignment} bytes"
        mend = f"start it {excess / size:g} elements earlier, and add that to the coordinates"
        raise refusal(f"the tensor's base address modulo {alignment}", excess, limit, mend)
    if not options.interleave:
        return shape
    slices, excess = divmod(shape[-1] * size, alignment)
    if excess:
        limit = f"an interleaved one holds whole slices of {alignment // size} channels"
        mend = f"pad it with zeros to {(slices + 1) * alignment // size}"
        raise refusal(f"the tensor's shape[{rank - 1}]", shape[-1], limit, mend)
    return (*shape[:-1], slices)


def _check_width(field: str, width: int, size: int, options: Options) -> None:
    """The elements in a box's row."""
    if options.interleave:
        return _in_range(field, width, 1, _MOST_BOX)
    span, nbytes = options.swizzle.swizzle.span, width * size
    if span > 1 and nbytes > span:
        limit = f"its {nbytes} bytes exceed the {span}-byte span of {options.swizzle}"
        raise refusal(field, width, limit, f"{span // size} would fit")
    if width > 0:
        _in_range(field, width, 1, _MOST_BOX)
    if width < 1 or nbytes % CHUNK:
        limit = f"its {nbytes} bytes must be a positive multiple of {CHUNK}"
        raise refusal(
            field, width, limit, f"{max(CHUNK, nbytes + -nbytes % CHUNK) // size} would do"
        )


def _walk(
    dtype: DType,
    shape: tuple[int, ...],
    strides: Sequence[int],
    options: Options,
    periods: Sequence[int],
    rows: int,
    width: int,
) -> Traversal:
    """`periods` are for every dimension but an uninterleaved last one, `width` long."""
    size, swizzle, strides = dtype.itemsize, options.swizzle.swizzle, _used(shape, strides)
    if options.interleave:
        # Each slice is a row of its own.
        strides = [*strides[:-1], options.interleave]
        row_bytes = extent = pitch = options.interleave
    else:
        row_bytes, extent = width * size, shape[-1] * size
        pitch = swizzle.span if swizzle.bits else row_bytes
    if rows * pitch > _MOST_BOX_BYTES:
        raise refusal(
            "a box's size", f"{rows * pitch:,} bytes", "the limit is 1 GiB", "use smaller boxes"
        )
    axes = tuple(map(RowAxis, shape, strides, options.elem_stride, periods))
    return Traversal(axes or (RowAxis(1, 0, 1, 1),), rows, row_bytes, extent, size, pitch, swizzle)


def tiled(
    dtype: DType, shape: tuple[int, ...], strides: Sequence[int], options: Options, tile_size: Any
) -> Descriptor:
    box = _entries("tile_size", tile_size, len(shape), "dimension")
    _check_width(f"tile_size[{len(box) - 1}]", box[-1], dtype.itemsize, options)
    _all_in_range("tile_size", box, 1, _MOST_BOX)
    periods = [-(-size // step) for size, step in zip(box, options.elem_stride, strict=True)]
    if options.interleave:
        periods[1] = 1  # a copy takes one slice of the channels
    else:
        periods.pop()
    walk = _walk(dtype, shape, strides, options, periods, math.prod(periods), box[-1])
    return Descriptor(dtype, shape, options, walk, tile_size=box)


def im2col(
    dtype: DType,
    shape: tuple[int, ...],
    strides: Sequence[int],
    options: Options,
    corners: tuple[Any, Any],
    channels: Any,
    pixels: Any,
) -> Descriptor:
    count, half = len(shape) - 2, 1 << CORNER_BITS[len(shape)] - 1
    lower, upper = (
        _entries(f"{name}_corner", corner, count, "spatial dimension")
        for name, corner in zip(("lower", "upper"), corners, strict=True)
    )
    _all_in_range("lower_corner", lower, -half, half - 1)
    _all_in_range("upper_corner", upper, -half, half - 1)
    channels, pixels = integer(channels, "channels_per_pixel"), integer(pixels, "pixels_per_column")
    _check_width("channels_per_pixel", channels, dtype.itemsize, options)
    _in_range("pixels_per_column", pixels, 1, _MOST_PIXELS)
    # The walk never comes back to an image, and stays in one slice of the channels.
    periods = [pixels, 1] if options.interleave else [pixels]
    for index, (low, high) in enumerate(zip(lower, upper, strict=True)):
        size, step = shape[len(periods)], options.elem_stride[len(periods)]
        if size + high <= low:
            limit = f"the bounding box from {low} to {size - 1 + high} would be empty"
            raise refusal(f"upper_corner[{index}]", high, limit, f"{low - size + 1} is the least")
        periods.append((size - 1 + high - low) // step + 1)
    walk = _walk(dtype, shape, strides, options, periods, pixels, channels)
    return Descriptor(dtype, shape, options, walk, corners=tuple(zip(lower, upper, strict=True)))
