"""Records of 64-bit words, which compiled code and Python share."""

from typing import Any

import numpy as np

from accel_emu.ir.builder import Index, Value
from accel_emu.ir.nodes import I64


def words(names: str, **arrays: int) -> np.dtype[Any]:
    return np.dtype(
        [(name, "i8") for name in names.split()] + [(k, "i8", n) for k, n in arrays.items()]
    )


class Record:
    """The fields of a record at an address, for compiled code to read and assign."""

    def __init__(self, layout: np.dtype[Any], address: Value) -> None:
        self.__dict__.update(layout=layout, address=address)

    def field(self, name: str) -> Value:
        """Its address."""
        address: Value = self.address + self.layout.fields[name][1]
        return address

    def __getattr__(self, name: str) -> Any:
        return self.address.builder.load(I64, self.address, self.layout.fields[name][1], 8)

    def __setattr__(self, name: str, value: Index) -> None:
        b = self.address.builder
        word = value.convert(I64) if isinstance(value, Value) else b.constant(I64, int(value))
        b.store(self.address, self.layout.fields[name][1], word, 8)


def record_at(layout: np.dtype[Any], base: Value, number: Value) -> Record:
    return Record(layout, base + number.convert(I64) * layout.itemsize)
