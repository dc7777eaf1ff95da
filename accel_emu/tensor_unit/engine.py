"""The two contexts that drive the Tensor Unit."""

from collections.abc import Iterable

from accel_emu.layout.mapping import spell
from accel_emu.machine import shuffles, windows
from accel_emu.machine.dm import DmTensor, InDm
from accel_emu.machine.machine import Engine
from accel_emu.machine.shape import Memory
from accel_emu.machine.tensor import Text, operand
from accel_emu.tensor_unit import fetch
from accel_emu.tensor_unit.stream import Stream


class TuContext(Engine):
    """`ctx.main` drives every engine. `ctx.sub` cannot contract, but can copy and fill."""

    def begin(self, view: InDm) -> Stream:
        source = operand(view, Memory.DM, "the source of a pass")
        self.machine.check_owns(source.storage.machine, "the source of this pass")
        return Stream(self, source.corner, "begin", fetch.begin(windows.read_only(source)))

    def parallel_copy_chip_slice(
        self,
        view: InDm,
        indices: Iterable[int],
        *,
        axis: Text = None,
        tiled_element: Text = None,
        element: Text = None,
    ) -> DmTensor:
        """Chip `i` keeps index `indices[i]` of `axis`, the outermost term of its elements."""
        return self._copy_slices(view, "chip", indices, axis, tiled_element, element)

    def parallel_copy_cluster_slice(
        self,
        view: InDm,
        indices: Iterable[int],
        *,
        axis: Text = None,
        tiled_element: Text = None,
        element: Text = None,
    ) -> DmTensor:
        """Cluster `i` keeps index `indices[i]` of `axis`, the outermost term of its elements."""
        return self._copy_slices(view, "cluster", indices, axis, tiled_element, element)

    def _copy_slices(
        self, view: InDm, level: str, indices: Iterable[int], axis: Text, tiled: Text, element: Text
    ) -> DmTensor:
        source = operand(view, Memory.DM, "the source of a parallel copy")
        texts = spell(axis), spell(tiled), spell(element)
        return DmTensor(shuffles.copy_slices(source, self, level, indices, texts))
