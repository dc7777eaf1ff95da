"""One case on the GPU: the driver encodes its descriptor, and `probe.cu` issues the copy."""

import struct
from pathlib import Path

import numpy as np
from box_oracle import payload_bytes, stage_bytes

import accel_emu as ae
from accel_emu.backend.cubes import DriverMap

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


def driver_map(case):
    fields = {name: getattr(case, name) for name in DriverMap._fields}
    return DriverMap(**fields | {"dtype": "tf32" if case.tf32 else case.dtype})


def _encode(device, case, address):
    try:
        return device.encode(driver_map(case), address)
    except ae.BackendError as error:
        if getattr(error, "status", None) == _INVALID_VALUE:
            raise Unusual("refused") from None
        raise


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
        "128s2Q2I8i8x", _encode(device, case, memory.pointer), stage.pointer, finished.pointer,
        size + _GUARD, payload_bytes(case), *coords, *offsets,
    )  # fmt: skip
    device.compile(kernel_source(case))(1, 1, argument)
    after = device.download(stage)
    if after[size:].any():
        raise Unusual("wrote past the stage")
    if not device.download(finished).any():
        raise Unusual("reported another byte count")
    return after[:size] if case.operation == "load" else device.download(memory)
