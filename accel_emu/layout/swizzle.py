"""Swizzles, which spread a tile's rows over the banks of shared memory."""

import enum
from dataclasses import dataclass
from typing import Any

import numpy as np

from accel_emu.errors import ArgumentError
from accel_emu.layout.traced import widened


@dataclass(frozen=True)
class Swizzle:
    """XORs `bits` bits of a byte offset, from bit `base + shift`, into those from bit `base`.

    With a negative shift, the bits from `base` go into those `-shift` higher.
    """

    bits: int
    base: int
    shift: int

    def __post_init__(self) -> None:
        fields = self.bits, self.base, self.shift
        if not all(isinstance(field, int | np.integer) for field in fields) or min(fields[:2]) < 0:
            raise ArgumentError(f"{self} needs integers, and a shift alone may be negative")
        for name in ("bits", "base", "shift"):
            object.__setattr__(self, name, int(getattr(self, name)))
        if abs(self.shift) < self.bits or self.bits + self.base + abs(self.shift) > 31:
            raise ArgumentError(f"{self} needs two bit fields that do not overlap, within 31 bits")

    @classmethod
    def none(cls) -> "Swizzle":
        return cls(0, 0, 0)

    @property
    def mask(self) -> int:
        """The bits that are read."""
        return (1 << self.bits) - 1 << self.base + max(self.shift, 0)

    @property
    def span(self) -> int:
        """The aligned bytes within which it permutes."""
        return 1 << self.bits + self.base + max(-self.shift, 0) if self.bits else 1

    @property
    def period(self) -> int:
        """The bytes after which the pattern repeats."""
        return 1 << self.bits + self.base + abs(self.shift) if self.bits else 1

    def apply(self, offset: Any, type_size: int = 1) -> Any:
        """Where item `offset` of `type_size` bytes lies. For ints, arrays and traced values."""
        if type_size < 1:
            raise ArgumentError(f"type_size must be at least 1, not {type_size}")
        if not self.bits:
            return offset
        at = widened(offset) * type_size
        read = at & self.mask
        at = at ^ (read >> self.shift if self.shift > 0 else read << -self.shift)
        return at if type_size == 1 else divmod(at, type_size)[0]


class SwizzleMode(enum.Enum):
    """The swizzles of the TMA, each named for the bytes within which it permutes 16-byte chunks."""

    NONE = Swizzle.none()
    B32 = Swizzle(1, 4, 3)
    B64 = Swizzle(2, 4, 3)
    B128 = Swizzle(3, 4, 3)

    @property
    def swizzle(self) -> Swizzle:
        return self.value
