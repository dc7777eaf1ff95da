"""Has the driver encode a TMA descriptor. CuPy has no call for it."""

import ctypes
from collections.abc import Sequence
from ctypes import c_int32, c_uint32, c_uint64, c_void_p
from typing import Any

from accel_emu.backend.cubes import DriverMap
from accel_emu.errors import BackendError
from accel_emu.layout.dtypes import BITS, BY_NAME

DESCRIPTOR_BYTES = 128
# In the order of cuda.h's enumerations. A type that it lacks is moved as unsigned bits.
_TYPES = ["u8", "u16", "u32", "i32", "u64", "i64", "f16", "f32", "f64", "bf16", "f32 ftz", "tf32"]
_SWIZZLES, _INTERLEAVES = [0, 32, 64, 128], [0, 16, 32]


def driver_call(map: DriverMap, address: int) -> tuple[str, list[Any]]:
    """The name of the driver's function, and its arguments after the descriptor."""

    def innermost_first(kind: Any, values: Sequence[int]) -> Any:
        return (kind * max(1, len(values)))(*reversed(values))

    if map.tile_size:
        name, box = "Tiled", [innermost_first(c_uint32, map.tile_size)]
    else:
        corners = (innermost_first(c_int32, corner) for corner in (map.lower, map.upper))
        name, box = "Im2col", [*corners, map.channels, map.pixels]
    return f"cuTensorMapEncode{name}", [
        _TYPES.index(map.dtype if map.dtype in _TYPES else f"u{BITS[BY_NAME[map.dtype]]}"),
        len(map.shape),
        c_void_p(address),
        innermost_first(c_uint64, map.shape),
        innermost_first(c_uint64, map.strides[:-1]),
        *box,
        innermost_first(c_uint32, map.elem_stride),
        _INTERLEAVES.index(map.interleave),
        _SWIZZLES.index(map.swizzle),
        0,  # no L2 promotion
        int(map.nan_fill),
    ]


def for_architecture(descriptor: bytes, map: DriverMap, architecture: int) -> bytes:
    """On Blackwell, drivers are known to set a bit that makes small tensors fault."""
    span = sum((size - 1) * stride for size, stride in zip(map.shape, map.strides, strict=True))
    if not 100 <= architecture < 130 or span + 1 >= 128 << 10:
        return descriptor
    return (int.from_bytes(descriptor, "little") & ~(1 << 85)).to_bytes(len(descriptor), "little")


def encode(map: DriverMap, address: int) -> bytes:
    room = ctypes.create_string_buffer(2 * DESCRIPTOR_BYTES)
    start = ctypes.addressof(room) + -ctypes.addressof(room) % DESCRIPTOR_BYTES
    name, arguments = driver_call(map, address)
    if status := getattr(ctypes.CDLL("libcuda.so.1"), name)(c_void_p(start), *arguments):
        raise BackendError(f"{name} gave error {status} for {map}", status=status)
    return ctypes.string_at(start, DESCRIPTOR_BYTES)
