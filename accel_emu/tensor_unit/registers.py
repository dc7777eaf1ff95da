"""Tensors in the register files."""

from typing import Any, Self

from accel_emu.errors import ArgumentError, user_site
from accel_emu.layout.dtypes import as_dtype
from accel_emu.layout.mapping import Mapping, spell
from accel_emu.machine import execute
from accel_emu.machine.machine import Machine
from accel_emu.machine.shape import Memory, derive
from accel_emu.machine.tensor import InSlices, Text, machine_of


class _InRegisters(InSlices):
    __slots__ = ()

    @classmethod
    def new(cls, ctx: Machine, dtype: Any, **levels: Text) -> Self:
        """A tensor whose cells are undefined. It takes a mapping for each of its levels."""
        if unknown := set(levels) - set(cls.memory.levels):
            raise ArgumentError(f"a {cls.memory.label} tensor has no level {min(unknown)}")
        shape = derive(None, cls.memory, *(spell(levels.get(name)) for name in cls.memory.levels))
        return cls(execute.new(machine_of(ctx), shape, as_dtype(dtype), user_site()))


class TrfTensor(_InRegisters):
    """The stationary operand of a contraction. `to_trf` makes one."""

    __slots__ = ()
    memory = Memory.TRF

    @property
    def lane(self) -> Mapping:
        return self._ref.shape["lane"]


class VrfTensor(_InRegisters):
    """An operand of the Vector engine. `to_vrf` makes one."""

    __slots__ = ()
    memory = Memory.VRF
