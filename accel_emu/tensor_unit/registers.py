"""Tensors in the register files."""

from accel_emu.layout.mapping import Mapping
from accel_emu.machine.shape import Memory
from accel_emu.machine.tensor import InSlices


class TrfTensor(InSlices):
    """The stationary operand of a contraction. `to_trf` makes one."""

    __slots__ = ()
    memory = Memory.TRF

    @property
    def lane(self) -> Mapping:
        return self._ref.shape["lane"]


class VrfTensor(InSlices):
    """An operand of the Vector engine. `to_vrf` makes one."""

    __slots__ = ()
    memory = Memory.VRF
