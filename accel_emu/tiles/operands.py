"""The arrays and tensors that boxes are moved between."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from accel_emu.backend.base import Backend, Buffer
from accel_emu.backend.select import select
from accel_emu.errors import ArgumentError, MappingError, ReadOnlyError
from accel_emu.ir.program import Program
from accel_emu.layout import dtypes, regions
from accel_emu.layout.digits import normalize
from accel_emu.layout.dtypes import BITS, NAMES, Array, DType, as_dtype
from accel_emu.layout.expression import terms_of
from accel_emu.layout.nest import Loop, Nest
from accel_emu.layout.plan import Plan, live_boxes
from accel_emu.machine import arrays
from accel_emu.machine.shape import Shape
from accel_emu.machine.storage import Ref
from accel_emu.machine.tensor import OnDevice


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
    is_dense = tuple(s for s, _ in loops) == _dense(tuple(n for _, n in loops), size)[0]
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

    def check_writable(self, role: str) -> None:
        if not self.is_writable:
            mend = "use view_mut()" if self.ref else "pass a writable array"
            raise ReadOnlyError(f"{role} is read-only; {mend}")
        if self.footprint.has_aliases:
            raise ReadOnlyError(
                f"{role} cannot be written, since its strides {self.strides} make some of "
                "its elements share memory"
            )

    def span(self) -> tuple[int, int]:
        """The addresses between which an array of the user's could alias it."""
        start, stop, _, _ = self.footprint
        return self.pointer + start, self.pointer + stop

    def overlaps(self, other: "Strided") -> bool:
        (start, stop), (other_start, other_stop) = self.span(), other.span()
        return start < other_stop and other_start < stop

    def rearranged(
        self, shape: Sequence[int], strides: Sequence[int], offset: int = 0
    ) -> "Strided":
        """The same memory of a plain array, under another shape."""
        pointer = self.pointer + offset
        return Strided(self.backend, self.dtype, (*shape,), (*strides,), pointer, self.owner)


class Stored(Strided):
    """A device tensor or view, shaped by its element terms. Chips or slices lie `pitch` apart."""

    def __init__(self, tensor: OnDevice, role: str) -> None:
        self.ref = ref = tensor._ref
        self.backend, self.dtype = ref.storage.machine.backend, ref.storage.dtype
        self.is_writable = tensor._is_writable
        _check_width(self.dtype, role)
        size = self.dtype.itemsize
        self.shape, self.strides, self.live = _rectangle(ref.shape, size, role)
        self.footprint = _footprint(self.shape, self.strides, size)
        self.pitch, self._storage, self._start = (
            ref.shape.pitch * size,
            ref.storage,
            ref.start * size,
        )

    def span(self) -> tuple[int, int]:
        buffer = self._storage.buffer
        return (
            (buffer.pointer, buffer.pointer + buffer.nbytes) if self._storage.exported else (0, 0)
        )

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
    return sizes, _dense(tuple(term.size for term in terms), size)[0], live


def _live_parts(shape: Shape) -> Array:
    """Which chips, or which slices by chip and cluster, are not padding."""
    sizes = [mapping.size for mapping in shape.levels.values()][:-1]
    live = np.zeros(math.prod(sizes), bool)
    firsts = regions.partition(shape.live, 0, Nest((0,), (Loop(live.size, (shape.pitch,)),)))[0]
    for box in firsts:
        loops = tuple(Loop(n, (stride // shape.pitch,)) for n, (stride,) in box.loops)
        regions.view(live, Nest((box.offsets[0] // shape.pitch,), loops))[...] = True
    return live.reshape(sizes)


def _check_width(dtype: DType, role: str) -> None:
    if BITS[dtype] == 4:
        raise ArgumentError(
            f"{role} holds {NAMES[dtype]}, but boxes and tiles address whole bytes; "
            "pack the values in pairs as u8"
        )


def _on_gpu(data: Any) -> Any:
    """A CuPy array that shares a GPU array's memory, or None for any other data."""
    if isinstance(data, np.ndarray) or not hasattr(data, "__cuda_array_interface__"):
        return None
    import cupy

    return data if isinstance(data, cupy.ndarray) else cupy.from_dlpack(data)


def in_place(data: Any, role: str, backend: Backend | None = None) -> Strided:
    """A tensor, a view or an array, where it lies. An array must be `backend`'s, if given."""
    if isinstance(data, OnDevice):
        return Stored(data, role)
    gpu = _on_gpu(data)
    array = arrays.as_numpy(data) if gpu is None else gpu
    if backend is None:
        backend = select("cpu" if gpu is None else "cuda")
    elif not backend.holds(array):
        raise ArgumentError(f"{role} must be an array of the {backend.name} back end's own library")
    dtype = as_dtype(array.dtype)
    _check_width(dtype, role)
    if dtype != array.dtype or any(stride % dtype.itemsize for stride in array.strides):
        raise ArgumentError(
            f"{role} is used where it lies, so it needs this machine's byte order and strides of "
            f"whole elements; pass array.astype({dtype.name!r}, order='C')"
        )
    is_copy = gpu is None and not isinstance(data, np.ndarray) and array.flags.owndata
    is_writable = gpu is not None or (array.flags.writeable and not is_copy)
    return Strided(backend, dtype, array.shape, array.strides, _address(array), array, is_writable)


@lru_cache(maxsize=1024)
def _dense(shape: tuple[int, ...], size: int) -> tuple[tuple[int, ...], int]:
    """The strides and the bytes of a dense array."""
    strides = tuple(size * math.prod(shape[at + 1 :]) for at in range(len(shape)))
    return strides, max(1, size * math.prod(shape))


def allocate(backend: Backend, dtype: DType, shape: tuple[int, ...]) -> Strided:
    strides, nbytes = _dense(shape, dtype.itemsize)
    buffer = backend.allocate(nbytes)
    return Strided(backend, dtype, shape, strides, buffer.pointer, buffer)


def result(
    backend: Backend, dtype: DType, shape: tuple[int, ...], zeroed: bool = False
) -> tuple[Strided, Any]:
    """A new array to give to the user, both as an operand and as the back end's library has it."""
    new = allocate(backend, dtype, shape)
    if zeroed:
        backend.zero(new.owner)
    return new, backend.expose(new.owner, dtype, shape)


def output(out: Any, source: Strided, shape: tuple[int, ...]) -> Strided:
    """The array that the user gave for a result."""
    if isinstance(out, OnDevice):
        raise ArgumentError(f"out must be an array, not {out!r}")
    target, dtype = in_place(out, "out", source.backend), source.backend.shown(source.dtype)
    if target.shape != shape or target.dtype != dtype or not target.footprint.is_dense:
        raise ArgumentError(
            f"out must be a C-contiguous array of {NAMES[dtype]} with shape {shape}, not one of "
            f"{NAMES[target.dtype]} with shape {target.shape} and strides {target.strides}"
        )
    target.check_writable("out")
    if source.overlaps(target):
        raise ArgumentError("out shares memory with the source; use another array")
    return target


def copy(destination: Strided, source: Strided) -> None:
    """Between plain arrays of one shape and back end, in any layouts."""
    size = destination.dtype.itemsize
    plan = _copy_plan(destination.shape, destination.strides, source.strides, size)
    # Kernels take the alignment of an operand from its origin.
    operands = [
        (Buffer(each.owner, each.pointer & -_BASE, 0), each.pointer % _BASE // size)
        for each in (destination, source)
    ]
    destination.backend.map(plan, Program((8 * size,) * 2), operands)


_BASE = 1024


@lru_cache(maxsize=1024)
def _copy_plan(
    shape: tuple[int, ...], to: tuple[int, ...], origin: tuple[int, ...], size: int
) -> Plan:
    loops = (Loop(n, (d // size, s // size)) for n, d, s in zip(shape, to, origin, strict=True))
    return Plan((Nest((0, 0), tuple(loops)).merged(),))


def _converted(values: Array, dtype: DType) -> Array:
    """As a GPU casts: floats round to nearest, and saturate into integers, with NaN as 0."""
    if values.dtype.kind not in "biufV" or values.dtype.names:
        raise ArgumentError(f"cannot write values of {values.dtype} as {NAMES[dtype]}")
    with np.errstate(all="ignore"):
        if values.dtype.kind in "biu" or dtypes.is_float(dtype):
            return values.astype(dtype)
        limits, wide = np.iinfo(dtype), np.nan_to_num(values.astype(np.float64))
        clipped = wide.clip(limits.min, limits.max).astype(dtype)
        return np.where(wide >= limits.max, dtype.type(limits.max), clipped)


def _address(array: Any) -> int:
    address: int = array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr
    return address


def _is_aligned(array: Any) -> bool:
    return not isinstance(array, np.ndarray) or array.flags.aligned


def values_for(target: Strided, data: Any, role: str, casts: bool = False) -> Strided:
    """Values to write to `target`, in its type and on its back end. They are copied if need be."""
    backend, dtype = target.backend, target.dtype
    array = data if type(data) is np.ndarray else _on_gpu(data)
    if backend.holds(array) and backend.shown(dtype) == array.dtype and _is_aligned(array):
        values = Strided(backend, dtype, array.shape, array.strides, _address(array), array)
    else:
        array = arrays.as_numpy(data)
        if array.dtype.newbyteorder("=") != dtype and array.dtype != dtype:
            if not casts and hasattr(data, "dtype"):
                raise ArgumentError(f"{role} must hold {NAMES[dtype]}, not {array.dtype}")
            array = _converted(array, dtype)
        if not array.size:
            return allocate(backend, dtype, array.shape)
        array = np.require(arrays.native(array), requirements="A")
        buffer, strides = backend.from_host(array)
        in_bytes = tuple(stride * dtype.itemsize for stride in strides)
        values = Strided(backend, dtype, array.shape, in_bytes, buffer.pointer, buffer)
    return dense_copy(values) if target.overlaps(values) else values


def as_dense(values: Strided) -> Strided:
    return values if values.footprint.is_dense else dense_copy(values)


def dense_copy(values: Strided) -> Strided:
    dense = allocate(values.backend, values.dtype, values.shape)
    if 0 not in values.shape:
        copy(dense, values)
    return dense


def broadcast(values: Strided, shape: tuple[int, ...], role: str) -> Strided:
    if values.shape == shape:
        return values
    missing = len(shape) - len(values.shape)
    sizes, strides = (1,) * missing + values.shape, (0,) * missing + values.strides
    if missing < 0 or any(size not in (1, n) for size, n in zip(sizes, shape, strict=True)):
        raise ArgumentError(
            f"{role} must have shape {shape}, or broadcast to it, not {values.shape}"
        )
    return values.rearranged(shape, [s * (n > 1) for n, s in zip(sizes, strides, strict=True)])
