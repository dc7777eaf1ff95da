"""Takes the arrays that boxes are moved between, and makes those that are given back."""

from functools import lru_cache
from typing import Any

import numpy as np

from accel_emu.backend.base import Backend, Buffer
from accel_emu.backend.select import select
from accel_emu.errors import ArgumentError
from accel_emu.ir.program import Program
from accel_emu.layout.dtypes import NAMES, DType, as_dtype
from accel_emu.layout.nest import Loop, Nest
from accel_emu.layout.plan import Plan
from accel_emu.machine import arrays
from accel_emu.machine.tensor import OnDevice
from accel_emu.tiles.casts import cast
from accel_emu.tiles.strided import Stored, Strided, check_width, dense_layout


def _on_gpu(data: Any) -> Any:
    """A CuPy array that shares a GPU array's memory, or None for any other data."""
    if isinstance(data, np.ndarray) or not hasattr(data, "__cuda_array_interface__"):
        return None
    import cupy

    return data if isinstance(data, cupy.ndarray) else cupy.from_dlpack(data)


def as_array(data: Any) -> tuple[Any, bool]:
    """A NumPy or CuPy array of the data, and whether writing to it changes the data."""
    if (gpu := _on_gpu(data)) is not None:
        return gpu, True
    array = arrays.as_numpy(data)
    is_copy = not isinstance(data, np.ndarray) and array.flags.owndata
    is_copy |= hasattr(data, "is_neg") and data.is_neg()  # PyTorch's lazy negation
    return array, array.flags.writeable and not is_copy


def in_place(data: Any, role: str, backend: Backend | None = None) -> Strided:
    """A tensor, a view or an array, where it lies. An array must be `backend`'s, if given."""
    if isinstance(data, OnDevice):
        return Stored(data, role)
    array, is_writable = as_array(data)
    if backend is None:
        backend = select("cpu" if isinstance(array, np.ndarray) else "cuda")
    elif not backend.holds(array):
        raise ArgumentError(f"{role} must be an array of the {backend.name} back end's own library")
    dtype = as_dtype(array.dtype)
    check_width(dtype, role)
    if dtype != array.dtype or not _is_aligned(array):
        raise ArgumentError(
            f"{role} is used where it lies, so it needs this machine's byte order and aligned "
            f"elements; pass array.astype({dtype.name!r}, order='C')"
        )
    return Strided(
        backend, dtype, array.shape, array.strides, address_of(array), array, is_writable
    )


def allocate(backend: Backend, dtype: DType, shape: tuple[int, ...]) -> Strided:
    strides, nbytes = dense_layout(shape, dtype.itemsize)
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


def address_of(array: Any) -> int:
    address: int = array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr
    return address


def _is_aligned(array: Any) -> bool:
    return not isinstance(array, np.ndarray) or array.flags.aligned


def values_for(target: Strided, data: Any, role: str, casts: bool = False) -> Strided:
    """Values to write to `target`, in its type and on its back end. They are copied if need be."""
    backend, dtype = target.backend, target.dtype
    array = data if type(data) is np.ndarray else _on_gpu(data)
    if backend.holds(array) and backend.shown(dtype) == array.dtype and _is_aligned(array):
        values = Strided(backend, dtype, array.shape, array.strides, address_of(array), array)
    else:
        is_exact = isinstance(data, list | tuple) and not casts
        array = arrays.as_numpy(data)
        if is_exact:  # through objects, which keep all 64 bits
            array = arrays.converted(np.array(data, object), dtype)
        elif array.dtype.newbyteorder("=") != dtype and array.dtype != dtype:
            if not casts:
                raise ArgumentError(f"{role} must hold {NAMES[dtype]}, not {array.dtype}")
            array = cast(array, dtype)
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
