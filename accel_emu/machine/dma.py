"""The DMA engines. In every shuffle, `pattern[destination]` is the source, which may repeat."""

from collections.abc import Iterable

from accel_emu.machine import shuffles
from accel_emu.machine.dm import DmTensor, InDm
from accel_emu.machine.hbm import HbmTensor, InHbm
from accel_emu.machine.machine import Engine
from accel_emu.machine.shape import Memory
from accel_emu.machine.storage import Ref
from accel_emu.machine.tensor import OnDevice, operand


class ShuffleEngine(Engine):
    """The methods of `DmaContext` that need no tensor map."""

    def _shuffle(self, tensor: OnDevice, memory: Memory, level: str, pattern: Iterable[int]) -> Ref:
        source = operand(tensor, memory, f"the source of this {level} shuffle")
        return shuffles.shuffle(source, self, level, pattern)

    def hbm_chip_shuffle(self, tensor: InHbm, pattern: Iterable[int]) -> HbmTensor:
        return HbmTensor(self._shuffle(tensor, Memory.HBM, "chip", pattern))

    def hbm_cluster_shuffle(self, tensor: InHbm, pattern: Iterable[int]) -> HbmTensor:
        """Cuts each chip's elements into one equal, consecutive part for each cluster."""
        return HbmTensor(self._shuffle(tensor, Memory.HBM, "cluster", pattern))

    def dm_chip_shuffle(self, tensor: InDm, pattern: Iterable[int]) -> DmTensor:
        return DmTensor(self._shuffle(tensor, Memory.DM, "chip", pattern))

    def dm_cluster_shuffle(self, tensor: InDm, pattern: Iterable[int]) -> DmTensor:
        return DmTensor(self._shuffle(tensor, Memory.DM, "cluster", pattern))
