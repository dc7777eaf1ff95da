"""One case on the GPU: the driver encodes its descriptor, and `probe.cu` issues the copy."""

import ctypes
import struct
from ctypes import c_int32, c_uint32, c_uint64, c_void_p
from pathlib import Path

import numpy as np
from box_oracle import payload_bytes, stage_bytes

# In the order of cuda.h's enumerations.
_TYPES = ["u8", "u16", "u32", "i32", "u64", "i64", "f16", "f32", "f64", "bf16", "f32 ftz", "tf32"]
_SWIZZLES, _INTERLEAVES = [0, 32, 64, 128], [0, 16, 32]
_INVALID_VALUE = 1
_GUARD = 4096  # bytes after the stage, which must stay zero


class Unusual(Exception):
    """The copy gave no bytes to compare."""


def kernel_source(case):
    rank = len(case.shape)
    tensor = f"[%0, {{{', '.join(f'%{3 + n}' for n in range(rank))}}}]"
    if case.operation == "load":
        mode, offsets = "", ""
        if not case.tile_size:
            mode, offsets = ".im2col", f", {{{', '.join(f'%{8 + n}' for n in range(rank - 2))}}}"
        copy = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global{mode}"
        copy += f".mbarrier::complete_tx::bytes [%1], {tensor}, [%2]{offsets};"
    else:
        name, mode = (
            ("cp", "") if case.operation == "store" else ("cp.reduce", f".{case.operation}")
        )
        mode += "" if case.tile_size else ".im2col_no_offs"
        copy = (
            f"{name}.async.bulk.tensor.{rank}d.global.shared::cta{mode}.bulk_group {tensor}, [%1];"
        )
    probe = Path(__file__).with_name("probe.cu").read_text()
    return f'#define LOADS {int(case.operation == "load")}\n#define COPY "{copy}"\n{probe}'


def driver_call(case, address):
    """The name of the driver's function, and its arguments after the descriptor."""

    def innermost_first(kind, values):
        return (kind * max(1, len(values)))(*reversed(values))

    if case.tile_size:
        name, box = "Tiled", [innermost_first(c_uint32, case.tile_size)]
    else:
        corners = (innermost_first(c_int32, corner) for corner in (case.lower, case.upper))
        name, box = "Im2col", [*corners, case.channels, case.pixels]
    return f"cuTensorMapEncode{name}", [
        _TYPES.index("tf32" if case.tf32 else case.dtype),
        len(case.shape),
        c_void_p(address),
        innermost_first(c_uint64, case.shape),
        innermost_first(c_uint64, case.strides[:-1]),
        *box,
        innermost_first(c_uint32, case.elem_stride),
        _INTERLEAVES.index(case.interleave),
        _SWIZZLES.index(case.swizzle),
        0,  # no L2 promotion
        int(case.nan_fill),
    ]


def _encode(case, address):
    room = ctypes.create_string_buffer(192)
    start = ctypes.addressof(room) + -ctypes.addressof(room) % 64
    name, arguments = driver_call(case, address)
    status = getattr(ctypes.CDLL("libcuda.so.1"), name)(c_void_p(start), *arguments)
    if status == _INVALID_VALUE:
        raise Unusual("refused")
    assert status == 0, f"{name} gave {status}"
    return ctypes.string_at(start, 128)


def run(device, case):
    """The bytes of the stage after a load, or of the tensor's memory after a store."""

    def uploaded(data):
        buffer = device.allocate(data.size)
        device.upload(buffer, data)
        return buffer

    size, before = stage_bytes(case), case.noise("shared", stage_bytes(case))
    memory, finished = uploaded(case.memory()), uploaded(np.zeros(4, np.uint8))
    stage = uploaded(np.pad(before, (0, _GUARD)))
    coords = [*reversed(case.coords[0]), *[0] * 5][:5]
    offsets = [*reversed(case.offsets[0] if case.offsets else []), *[0] * 3][:3]
    argument = struct.pack(
        "128s2Q2I8i8x", _encode(case, memory.pointer), stage.pointer, finished.pointer,
        size + _GUARD, payload_bytes(case), *coords, *offsets,
    )  # fmt: skip
    device.compile(kernel_source(case))(1, 1, argument)
    after = device.download(stage)
    if after[size:].any():
        raise Unusual("wrote past the stage")
    if not device.download(finished).any():
        raise Unusual("reported another byte count")
    return after[:size] if case.operation == "load" else device.download(memory)
