"""What all device tensors and views have in common."""

import math
from typing import Any, ClassVar, NoReturn, Self, TypeVar

import numpy as np

from accel_emu.errors import ArgumentError, OutOfBoundsError, ReadOnlyError
from accel_emu.layout import dtypes
from accel_emu.layout.dtypes import BITS, NAMES, DType
from accel_emu.layout.expression import Padding
from accel_emu.layout.mapping import Mapping, MappingLike, spell
from accel_emu.machine import arrays, readback, windows
from accel_emu.machine.machine import Machine, integer
from accel_emu.machine.shape import Memory
from accel_emu.machine.storage import Ref

Text = MappingLike | None
T = TypeVar("T", bound="OnDevice")


class OnDevice:
    """A tensor or a view. Make one with `new`, a transfer or a Tensor Unit pass."""

    __slots__ = ("_ref",)
    memory: ClassVar[Memory]
    _mutable: ClassVar[bool] = False

    def __init__(self, ref: Ref) -> None:
        self._ref = ref

    @property
    def dtype(self) -> DType:
        return self._ref.storage.dtype

    @property
    def _is_writable(self) -> bool:
        return self._mutable or isinstance(self, Exportable)

    @property
    def chip(self) -> Mapping:
        return self._ref.shape["chip"]

    @property
    def element(self) -> Mapping:
        return self._ref.shape["element"]

    @property
    def axes(self) -> tuple[str, ...]:
        """The names of `peek()`'s dimensions."""
        return tuple(axis.name for axis in self._ref.shape.axes)

    def peek(self, *axes: str) -> "np.ma.MaskedArray[Any, Any]":
        """A copy with one dimension for each axis, in the order given or else as declared.

        Undefined cells, and those that the mapping skips, are masked. It records no event.
        """
        return readback.peek(self._ref, axes)

    def _tile(self, level: str, start: int, index: Text, length: int, result: Text) -> Self:
        kind = Padding.BOTTOM if self._mutable else Padding.TOP
        ref = windows.tile(self._ref, level, start, spell(index), length, spell(result), kind)
        return type(self)(ref)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise ArgumentError(f"it is in {self.memory.label}; use to_host, or peek")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({NAMES[self.dtype]}, {self._ref.shape})"

    def _repr_html_(self) -> str:
        return self._ref.shape.as_html(self, self.dtype)


class InSlices(OnDevice):
    """A tensor or a view in DM or a register file."""

    __slots__ = ()

    @property
    def cluster(self) -> Mapping:
        return self._ref.shape["cluster"]

    @property
    def slice(self) -> Mapping:
        return self._ref.shape["slice"]


class Tiled(OnDevice):
    """A view of HBM or DM. Cells outside a tile become `#` padding, or `#{!}` if it is mutable."""

    __slots__ = ()

    def tile(
        self, start: int, *, index: Text = None, length: int = 1, element: Text = None
    ) -> Self:
        """`length` values of `index`, a term of the element mapping, from `start` on."""
        return self._tile("element", start, index, length, element)

    def chip_tile(
        self, start: int, *, index: Text = None, length: int = 1, chip: Text = None
    ) -> Self:
        """A tile of the chips. `index` defaults to the whole chip mapping."""
        return self._tile("chip", start, index, length, chip)


class Exportable(OnDevice):
    """A whole tensor, whose storage other libraries may use in place."""

    __slots__ = ()

    @property
    def array(self) -> Any:
        """The storage, with one dimension for each level: CuPy on CUDA, NumPy on the CPU.

        All its cells count as defined from now on. 4-bit values come packed, as u8. Under MPI it
        has this rank's chips alone.
        """
        readback.check_allowed("array")
        storage = self._ref.storage
        _, *outer, inner = (mapping.size for mapping in self._ref.shape.levels.values())
        dtype, inner = (dtypes.u8, inner // 2) if BITS[self.dtype] == 4 else (self.dtype, inner)
        chips = self._local_chips()
        start, shape = chips.start * math.prod(outer) * inner, (len(chips), *outer, inner)
        return storage.machine.backend.expose_part(storage.export(), dtype, start, shape)

    def _local_chips(self) -> range:
        own = self._ref.storage.machine.local_chips
        return range(own.start, min(own.stop, self.chip.size))

    def shard(self, chip: int, cluster: int | None = None) -> Any:
        """A chip's or a cluster's part of `array`. In HBM, clusters are equal parts of a chip."""
        shape, clusters = self._ref.shape, self._ref.storage.machine.spec.clusters
        counts = {"chip": (chip, self.chip.size)}
        if cluster is not None:
            in_dm = "cluster" in shape.levels
            counts["cluster"] = cluster, shape["cluster"].size if in_dm else clusters
            if not in_dm and shape.pitch * min(8, BITS[self.dtype]) % (8 * clusters):
                raise ArgumentError(f"`{self.element}` does not divide into {clusters} clusters")
        for name, (index, count) in counts.items():
            if not 0 <= integer(index, name) < count:
                raise OutOfBoundsError(f"the tensor has {count} {name}s, so none is {index}")
        if chip not in (own := self._local_chips()):
            raise OutOfBoundsError(f"chip {chip} is on another rank; see ctx.local_chips")
        part = self.array[chip - own.start]
        if cluster is None:
            return part
        return (part if part.ndim > 1 else part.reshape(clusters, -1))[cluster]

    def __dlpack__(self, **options: Any) -> Any:
        backend = self._ref.storage.machine.backend
        return arrays.to_dlpack(
            self.array, self.dtype, lambda array: backend.dlpack(array, **options)
        )

    def __dlpack_device__(self) -> Any:
        backend = self._ref.storage.machine.backend
        return backend.expose(backend.allocate(1), dtypes.u8, (1,)).__dlpack_device__()


def machine_of(ctx: Machine) -> Machine:
    if not isinstance(ctx, Machine):
        raise ArgumentError(f"the first argument must be an ae.Context, not {ctx!r}")
    return ctx


def operand(value: object, memory: Memory, role: str) -> Ref:
    if not isinstance(value, OnDevice) or value.memory is not memory:
        raise ArgumentError(f"{role} must be in {memory.label}, but it is {_name(value)}")
    return value._ref


def destination(value: object, memory: Memory, operation: str) -> Ref:
    """A mutable view, or a whole tensor, for an operation to write."""
    ref = operand(value, memory, f"the destination of {operation}")
    if isinstance(value, OnDevice) and not value._is_writable:
        raise ReadOnlyError(f"{operation} cannot write through a read-only view; use view_mut()")
    return ref


def _name(value: object) -> str:
    return repr(value) if isinstance(value, OnDevice) else f"a {type(value).__name__}"
