"""A launch's tensors, arrays and maps, and the words that describe them."""

import math
from collections.abc import Hashable
from typing import Any

from accel_emu.backend.base import MapArgument
from accel_emu.backend.cubes import DriverMap
from accel_emu.cube import signatures, types
from accel_emu.cube.signatures import NARROW, PLACE, Mapped, Memory
from accel_emu.cube.tracer import Origin
from accel_emu.errors import ArgumentError, ReadOnlyError
from accel_emu.layout import dtypes
from accel_emu.machine.machine import Machine
from accel_emu.machine.shape import HBM
from accel_emu.machine.tensor import OnDevice
from accel_emu.tiles import operands
from accel_emu.tiles.strided import Stored, Strided
from accel_emu.tiles.tensor_map import TensorMap

ALIGNMENT = 32  # the most that any access needs of global memory


class Argument:
    """A tensor, a view, an array or a tensor map. `origin` says what the kernel does with it."""

    origin: Origin

    def __init__(self, value: Any, name: str, machine: Machine | None) -> None:
        self.name, self.map = f"`{name}`", value if isinstance(value, TensorMap) else None
        self.memory: Strided | None = None
        if self.map or isinstance(value, OnDevice):
            self.memory = (
                self.map._tensor if self.map else Stored(value, self.name, may_be_packed=True)
            )
            self.dtype, self.shape = self.memory.dtype, self.memory.shape
            steps = list(self.memory.steps)
        else:
            self.array, self.is_writable = operands.as_array(value)
            self.dtype, self.shape = types.as_dtype(self.array.dtype.type), self.array.shape
            steps = [abs(stride) // self.dtype.itemsize for stride in self.array.strides]
        if self.memory and (ref := self.memory.ref):
            if ref.shape.memory is not HBM:
                raise ArgumentError(
                    f"{self.name} is in {ref.shape.memory.label}; a kernel takes HBM tensors"
                )
            if machine:
                machine.check_owns(ref.storage.machine, self.name)
        is_packed = isinstance(self.memory, Stored) and types.width(self.dtype) == 4
        is_wide = (
            max(math.prod(self.shape), signatures.span(self.shape, steps), *self.shape, 0) >= NARROW
        )
        self.kind: Memory | Mapped = Memory(self.dtype, len(self.shape), is_packed, is_wide)
        self.is_wide, self.is_packed = is_wide, is_packed
        if self.map:
            self.kind = Mapped.of(self.kind, self.map._descriptor)

    @property
    def is_written(self) -> bool:
        return "write" in self.origin.uses

    @property
    def writes_array(self) -> bool:
        return self.is_written and not (self.memory and self.memory.ref)

    @property
    def identity(self) -> Hashable:
        """Of an array: the same for two views of the same elements."""
        return operands.address_of(self.array), self.array.dtype, self.shape, self.array.strides

    @property
    def can_lie_in_place(self) -> bool:
        array, size = self.array, self.dtype.itemsize
        steps = (stride for n, stride in zip(array.shape, array.strides, strict=True) if n > 1)
        is_plain = array.dtype == self.dtype and getattr(array.flags, "aligned", True)
        is_strided = "strides" in self.origin.uses and all(x >= 0 and x % size == 0 for x in steps)
        return bool(is_plain and (array.flags.c_contiguous or is_strided))

    def check(self) -> None:
        uses, memory = self.origin.uses, self.memory
        if self.is_written and memory:
            memory.check_writable(f"{self.name}, which the kernel writes,")
        elif self.is_written and not self.is_writable:
            raise ReadOnlyError(
                f"{self.name}, which the kernel writes, is read-only; pass a writable array"
            )
        if memory and not memory.footprint.is_dense and "len" in uses and "strides" not in uses:
            raise ArgumentError(
                f"{self.name} has gaps (shape {memory.shape}, byte strides {memory.strides}), but "
                "the kernel takes its len() and never its stride(), so it would index the gaps"
            )

    def words(self, address: int, skipped: int = 0) -> bytes:
        """`skipped` elements lie between the address and the first."""
        assert self.memory
        size, steps = self.dtype.itemsize, self.memory.steps
        start = (address & 15) * (1 + self.is_packed) // size + skipped
        return PLACE.pack(address & -16, start) + signatures.layout_words(self.shape, steps)

    def span(self, address: int, skipped: int) -> tuple[int, int]:
        """The addresses at which its bytes start and stop."""
        assert self.memory
        return address, address + -(-(skipped + self.memory.footprint.stop) // (1 + self.is_packed))

    def for_tma(self, store: bool, address: int) -> MapArgument:
        assert self.map and self.memory
        described, size = self.map._descriptor, self.dtype.itemsize
        walk, options = described.walk, described.options
        strides = list(self.memory.strides)
        for axis in reversed(range(len(strides) - 1)):
            if self.shape[axis] == 1:  # the driver wants a valid one even here
                inner = (
                    strides[axis + 1] * self.shape[axis + 1]
                    if axis + 2 < len(strides)
                    else self.shape[-1] * size
                )
                strides[axis] = inner + -inner % ALIGNMENT
        driver = DriverMap(
            "tf32" if options.tf32 else dtypes.NAMES[self.dtype], described.shape, strides,
            options.elem_stride, options.interleave, walk.swizzle.span * bool(walk.swizzle.bits),
            options.nan_fill, described.tile_size, [x for x, _ in described.corners],
            [x for _, x in described.corners], walk.row_bytes // size, walk.rows,
        )  # fmt: skip
        return MapArgument((self.map._store(None) if store else self.map._load)[0], driver, address)
