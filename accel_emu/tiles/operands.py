"""The arrays and tensors that boxes are moved between."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from accel_emu.backend.base import Backend, Buffer
from accel_emu.backend.select import select
from accel_emu.errors import ArgumentError, MappingError, ReadOnlyError
from accel_emu.ir.program import Program
from accel_emu.layout import dtypes, regions
from accel_emu.layout.digits import normalize
from accel_emu.layout.dtypes import BITS, NAMES, Array, DType, as_dtype, u8
from accel_emu.layout.expression import terms_of
from accel_emu.layout.nest import Loop, Nest
from accel_emu.layout.plan import Plan, live_boxes
from accel_emu.machine import arrays
from accel_emu.machine.shape import Shape
from accel_emu.machine.storage import Ref
from accel_emu.machine.tensor import OnDevice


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

    def address(self, writing: bool = False) -> int:
        """Where its first element lies now."""
        return self.pointer

    def check_writable(self, role: str) -> None:
        if not self.is_writable:
            mend = "use view_mut()" if self.ref else "pass a writable array"
            raise ReadOnlyError(f"{role} is read-only; {mend}")
        if 0 in self.shape:
            return
        reach = self.dtype.itemsize
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride < reach:
                raise ReadOnlyError(
                    f"{role} cannot be written, since its strides {self.strides} make some of "
                    "its elements share memory"
                )
            reach += (size - 1) * stride

    def overlaps(self, other: "Strided") -> bool:
        if 0 in self.shape + other.shape or self.backend.name != other.backend.name:
            return False

        def span(each: Strided) -> tuple[int, int]:
            steps = [(n - 1) * stride for n, stride in zip(each.shape, each.strides, strict=True)]
            start = each.address() + sum(step for step in steps if step < 0)
            return start, start + sum(map(abs, steps)) + each.dtype.itemsize

        (start, stop), (other_start, other_stop) = span(self), span(other)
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
        terms, size = terms_of(ref.shape["element"].expression), self.dtype.itemsize
        prefixes = [live_boxes(normalize(term)) for term in terms]
        self.shape = tuple(boxes[0].cells for boxes in prefixes)
        self.strides = tuple(
            size * math.prod(term.size for term in terms[at + 1 :]) for at in range(len(terms))
        )
        self.pitch = ref.shape.pitch * size
        self.live = _live_parts(ref.shape)
        is_prefix = all(boxes == (regions.interval(0, boxes[0].cells),) for boxes in prefixes)
        if not is_prefix or ref.shape.identity.cells != self.live.sum() * math.prod(self.shape):
            raise MappingError(
                f"{role} takes its shape from the terms of `{ref.shape['element']}`, but their "
                "live cells form no rectangle; pad only the ends of whole terms"
            )
        self._storage, self._start = ref.storage, ref.start * size

    def overlaps(self, other: Strided) -> bool:
        if not self._storage.exported:
            return False
        buffer = self._storage.buffer
        return Strided(self.backend, u8, (buffer.nbytes,), (1,), buffer.pointer, None).overlaps(
            other
        )

    def address(self, writing: bool = False) -> int:
        self._storage.make_dense()
        if writing:
            self._storage.make_writable()
            self.backend.overwriting(self._storage.buffer)
        return self._storage.buffer.pointer + self._start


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
    if gpu is None:
        is_copy = not isinstance(data, np.ndarray) and array.flags.owndata
        pointer, is_writable = array.ctypes.data, array.flags.writeable and not is_copy
    else:
        pointer, is_writable = gpu.data.ptr, True
    return Strided(backend, dtype, array.shape, array.strides, pointer, array, is_writable)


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
    if target.shape != shape or target.dtype != dtype or not is_dense(target):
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


def values_for(target: Strided, data: Any, role: str, casts: bool = False) -> Strided:
    """Values to write to `target`, in its type and on its back end. They are copied if need be."""
    backend, dtype = target.backend, target.dtype
    if isinstance(data, OnDevice):
        raise ArgumentError(f"{role} must be an array, not {data!r}")
    array = _on_gpu(data)
    if array is not None and backend.holds(array) and backend.shown(dtype) == array.dtype:
        values = Strided(backend, dtype, array.shape, array.strides, array.data.ptr, array)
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


def dense_copy(values: Strided) -> Strided:
    dense = allocate(values.backend, values.dtype, values.shape)
    if 0 not in values.shape:
        copy(dense, values)
    return dense


def is_dense(values: Strided) -> bool:
    if 0 in values.shape:
        return True
    expected = values.dtype.itemsize
    for size, stride in zip(reversed(values.shape), reversed(values.strides), strict=True):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def broadcast(values: Strided, shape: tuple[int, ...], role: str) -> Strided:
    missing = len(shape) - len(values.shape)
    sizes, strides = (1,) * missing + values.shape, (0,) * missing + values.strides
    if missing < 0 or any(size not in (1, n) for size, n in zip(sizes, shape, strict=True)):
        raise ArgumentError(
            f"{role} must have shape {shape}, or broadcast to it, not {values.shape}"
        )
    return values.rearranged(shape, [s * (n > 1) for n, s in zip(sizes, strides, strict=True)])
