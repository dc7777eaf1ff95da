"""Arrays and device tensors as strided memory."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import numpy as np

from accel_emu.backend.base import Backend
from accel_emu.errors import ArgumentError, MappingError, ReadOnlyError
from accel_emu.layout import regions
from accel_emu.layout.digits import normalize
from accel_emu.layout.dtypes import BITS, NAMES, Array, DType, u8
from accel_emu.layout.expression import terms_of
from accel_emu.layout.nest import Loop, Nest
from accel_emu.layout.plan import live_boxes
from accel_emu.machine.ranks import moves
from accel_emu.machine.shape import Shape
from accel_emu.machine.storage import Ref
from accel_emu.machine.tensor import OnDevice


@lru_cache(maxsize=1024)
def dense_layout(shape: tuple[int, ...], size: int) -> tuple[tuple[int, ...], int]:
    """The strides and the bytes of a dense array."""
    strides = tuple(size * math.prod(shape[at + 1 :]) for at in range(len(shape)))
    return strides, max(1, size * math.prod(shape))


class Footprint(NamedTuple):
    """What follows from a shape and its strides. Offsets count bytes from the first element."""

    start: int
    stop: int
    is_dense: bool
    has_aliases: bool


@lru_cache(maxsize=1024)
def _footprint(shape: tuple[int, ...], strides: tuple[int, ...], size: int) -> Footprint:
    if 0 in shape:
        return Footprint(0, 0, True, False)
    loops = [(stride, n) for stride, n in zip(strides, shape, strict=True) if n > 1]
    reach, has_aliases = size, False
    for stride, n in sorted((abs(stride), n) for stride, n in loops):
        has_aliases |= stride < reach
        reach += (n - 1) * stride
    start = sum((n - 1) * stride for stride, n in loops if stride < 0)
    is_dense = tuple(s for s, _ in loops) == dense_layout(tuple(n for _, n in loops), size)[0]
    return Footprint(start, start + reach, is_dense, has_aliases)


class Strided:
    """Elements in a back end's memory, with a NumPy-like shape. Strides count bytes."""

    ref: Ref | None = None  # where it is a device tensor

    def __init__(
        self,
        backend: Backend,
        dtype: DType,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        pointer: int,
        owner: Any,
        is_writable: bool = True,
    ) -> None:
        self.backend, self.dtype, self.shape, self.strides = backend, dtype, shape, strides
        self.pointer, self.owner, self.is_writable = pointer, owner, is_writable
        self.footprint = _footprint(shape, strides, dtype.itemsize)

    def address(self, writing: bool = False) -> int:
        """Where its first element lies now."""
        return self.pointer

    def __reduce__(self) -> NoReturn:
        raise ArgumentError(
            "maps and tiles point into memory, so they cannot be pickled or deep-copied; "
            "copy the array, and make a new one of that"
        )

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides in elements."""
        return tuple(stride // self.dtype.itemsize for stride in self.strides)

    @property
    def has_holes(self) -> bool:
        return bool(self.ref and self.ref.storage.holes)

    def check_writable(self, role: str) -> None:
        if not self.is_writable:
            mend = "use view_mut()" if self.ref else "pass a writable array"
            raise ReadOnlyError(f"{role} is read-only; {mend}")
        if self.footprint.has_aliases:
            raise ReadOnlyError(
                f"{role} cannot be written, since its strides {self.strides} make some of "
                "its elements share memory"
            )

    def overlaps(self, array: "Strided") -> bool:
        """Whether a plain array may share memory with this."""
        mine, theirs, gap = self.footprint, array.footprint, array.pointer - self.pointer
        return mine.start < gap + theirs.stop and gap + theirs.start < mine.stop

    def rearranged(
        self, shape: Sequence[int], strides: Sequence[int], offset: int = 0
    ) -> "Strided":
        """The same memory of a plain array, under another shape."""
        pointer = self.pointer + offset
        return Strided(self.backend, self.dtype, (*shape,), (*strides,), pointer, self.owner)


class Stored(Strided):
    """A device tensor or view, shaped by its element terms. Chips or slices lie `pitch` apart."""

    def __init__(self, tensor: OnDevice, role: str, may_be_packed: bool = False) -> None:
        """For packed 4-bit values, all that is said in bytes counts elements."""
        self.ref = ref = tensor._ref
        self.backend, self.dtype = ref.storage.machine.backend, ref.storage.dtype
        self.is_writable = tensor._is_writable
        if not may_be_packed:
            check_width(self.dtype, role)
        size = self.dtype.itemsize
        self.shape, self.strides, self.live = _rectangle(ref.shape, size, role)
        self.footprint, self.held = _footprint(self.shape, self.strides, size), self.live
        if (held := ref.held) is not None:  # `held` has the live parts that this rank has
            starts = np.arange(self.live.size).reshape(self.live.shape) * ref.shape.pitch
            self.held = self.live & (held.start <= starts) & (starts < held.stop)
        self.pitch, self._start = ref.shape.pitch * size, ref.start * size
        self._storage = ref.storage

    def overlaps(self, array: Strided) -> bool:
        if not self._storage.exported:
            return False
        buffer = self._storage.buffer
        whole = Strided(
            self.backend, u8, (buffer.nbytes,), (1,), buffer.pointer + buffer.skipped, buffer
        )
        return whole.overlaps(array)

    def share(self, array: Strided, operation: str) -> None:
        """Fills in the other ranks' chips of a dense array, whose first dimension is the chips."""
        if (ref := self.ref) and (ranks := self._storage.machine.ranks) and 0 not in array.shape:
            nbytes = math.prod(array.shape) * array.dtype.itemsize
            moves.share(ranks, ref, (array.owner, array.pointer), nbytes, operation)

    def address(self, writing: bool = False) -> int:
        self._storage.make_dense()
        if writing:
            self._storage.make_writable()
            self.backend.overwriting(self._storage.buffer)
        return self._storage.buffer.pointer + self._start


@lru_cache(maxsize=1024)
def _rectangle(
    shape: Shape, size: int, role: str
) -> tuple[tuple[int, ...], tuple[int, ...], Array]:
    """The sizes and the byte strides of a tensor's elements, and its live parts."""
    terms, live = terms_of(shape["element"].expression), _live_parts(shape)
    prefixes = [live_boxes(normalize(term)) for term in terms]
    sizes = tuple(boxes[0].cells for boxes in prefixes)
    is_prefix = all(boxes == (regions.interval(0, boxes[0].cells),) for boxes in prefixes)
    if not is_prefix or shape.identity.cells != live.sum() * math.prod(sizes):
        raise MappingError(
            f"{role} takes its shape from the terms of `{shape['element']}`, but their "
            "live cells form no rectangle; pad only the ends of whole terms"
        )
    return sizes, dense_layout(tuple(term.size for term in terms), size)[0], live


def _live_parts(shape: Shape) -> Array:
    """Which chips, or which slices by chip and cluster, are not padding."""
    sizes = [mapping.size for mapping in shape.levels.values()][:-1]
    live = np.zeros(math.prod(sizes), bool)
    firsts = regions.partition(shape.live, 0, Nest((0,), (Loop(live.size, (shape.pitch,)),)))[0]
    for box in firsts:
        loops = tuple(Loop(n, (stride // shape.pitch,)) for n, (stride,) in box.loops)
        regions.view(live, Nest((box.offsets[0] // shape.pitch,), loops))[...] = True
    return live.reshape(sizes)


def check_width(dtype: DType, role: str) -> None:
    if BITS[dtype] == 4:
        raise ArgumentError(
            f"{role} holds {NAMES[dtype]}, but boxes and tiles address whole bytes; "
            "pack the values in pairs as u8"
        )
