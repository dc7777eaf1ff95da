"""Reads one tensor of a safetensors file, without loading the others."""

import difflib
import json
import math
import os
from collections.abc import Iterable

import numpy as np

from accel_emu.errors import ArgumentError
from accel_emu.layout import dtypes
from accel_emu.layout.dtypes import Array

_DTYPES = dtypes.SAFETENSORS_NAMES | {"BOOL": np.dtype(bool)}


def unknown_name(name: str, names: Iterable[str], where: object) -> ArgumentError:
    known = sorted(names)
    near = difflib.get_close_matches(name, known, n=3) or known[:3]
    problem = f"has no tensor {name!r}" if name else "needs a tensor's name after a colon"
    return ArgumentError(f"{where} {problem}; the nearest of {len(known)}: {', '.join(near)}")


def read_safetensors(path: str | os.PathLike[str], name: str, label: str = "") -> Array:
    """A memory map of the tensor. `label` stands for the path where a name is unknown."""
    from safetensors import SafetensorError, safe_open

    try:
        # The library checks the header against the file, but gives NumPy no f8 and no memory map.
        with safe_open(path, framework="numpy") as checked:
            names = checked.keys()
        with open(path, "rb") as file:
            header = file.read(int.from_bytes(file.read(8), "little"))
    except (OSError, SafetensorError) as error:
        raise ArgumentError(f"cannot read {path} as safetensors: {error}") from None
    if name not in names:
        raise unknown_name(name, names, label or path)
    entry = json.loads(header)[name]
    if entry["dtype"] not in _DTYPES:
        raise ArgumentError(f"{name} in {path} has the unsupported dtype {entry['dtype']}")
    dtype, shape = _DTYPES[entry["dtype"]], tuple(entry["shape"])
    if math.prod(shape) == 0:
        return np.empty(shape, dtype)
    return np.memmap(path, dtype, "r", 8 + len(header) + entry["data_offsets"][0], shape)
