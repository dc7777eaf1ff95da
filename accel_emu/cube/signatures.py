"""What a trace knows of each argument, and the words through which the rest reaches it."""

import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from accel_emu.cube import types
from accel_emu.cube.casts import from_bits
from accel_emu.cube.maps import Map
from accel_emu.cube.slices import Tensor
from accel_emu.cube.tracer import Origin, Tracer
from accel_emu.cube.values import Scalar
from accel_emu.errors import ArgumentError
from accel_emu.ir.nodes import Type
from accel_emu.layout.dtypes import DType, f64
from accel_emu.tiles.descriptor import Descriptor

NARROW = 2**31 - 64  # counts below this, with a start added, fit an i32
PLACE = struct.Struct("2q")
_FLOAT = struct.Struct("d")


class Number(NamedTuple):
    dtype: DType
    is_weak: bool

    def trace(self, b: Tracer, origin: Origin) -> Scalar:
        scalar = from_bits(b.parameter(Type("u", 8 * self.dtype.itemsize)), self.dtype)
        return Scalar(scalar.value, self.dtype, None, self.is_weak)


_WEAK_FLOAT, _WEAK_I32, _BOOL = (
    Number(f64, True),
    Number(types.as_dtype(int), True),
    Number(types.boolean, False),
)


def number(value: Any) -> tuple[Number, bytes]:
    if type(value) is float:
        return _WEAK_FLOAT, _FLOAT.pack(value)
    if type(value) is int and -(2**31) <= value < 2**31:
        return _WEAK_I32, value.to_bytes(8, "little", signed=True)
    if isinstance(value, np.generic):
        return Number(types.as_dtype(type(value)), False), value.tobytes().ljust(8, b"\0")
    if isinstance(value, float):
        return number(float(value))
    if (dtype := types.holding(value, value)) is None:
        raise ArgumentError(f"{value} fits no integer type")
    return _BOOL if isinstance(value, bool) else Number(dtype, True), (value % 2**64).to_bytes(
        8, "little"
    )


class Memory(NamedTuple):
    """Its words are an aligned address, the elements to skip there, and then `layout_words`."""

    dtype: DType
    rank: int
    is_packed: bool
    is_wide: bool

    def trace(self, b: Tracer, origin: Origin) -> Tensor:
        pointer, index = b.memory(), b.index_type
        start, cells, *sizes = (
            Scalar(b.parameter(types.ir_type(index)), index, (0, most))
            for most in (31, *[types.limits(index)[1] - 31] * (1 + 2 * self.rank))
        )
        shape, strides = tuple(sizes[: self.rank]), tuple(sizes[self.rank :])
        return Tensor(
            pointer,
            self.dtype,
            frozenset([origin]),
            start,
            cells,
            0,
            self.is_packed,
            True,
            shape,
            strides,
        )


def span(shape: Sequence[int], steps: Sequence[int]) -> int:
    return (
        0 if 0 in shape else 1 + sum((n - 1) * step for n, step in zip(shape, steps, strict=True))
    )


@lru_cache(maxsize=4096)
def layout_words(shape: tuple[int, ...], steps: tuple[int, ...]) -> bytes:
    # The stride of a dimension of size 1 is made up, and may be anything.
    kept = (
        step if n > 1 or 0 <= step < NARROW else 0 for n, step in zip(shape, steps, strict=True)
    )
    return struct.pack(f"{1 + 2 * len(shape)}q", span(shape, steps), *shape, *kept)


class Mapped(NamedTuple):
    """A tensor map, with its descriptor's sizes and strides left out."""

    memory: Memory
    described: Descriptor

    @classmethod
    def of(cls, memory: Memory, described: Descriptor) -> "Mapped":
        walk = described.walk
        axes = tuple(
            axis._replace(size=1, stride=0, period=1 if at in described.spatial else axis.period)
            for at, axis in enumerate(walk.axes)
        )
        return cls(memory, described._replace(shape=(), walk=walk._replace(axes=axes, extent=0)))

    def trace(self, b: Tracer, origin: Origin) -> Map:
        return Map(self.memory.trace(b, origin), self.described)
