"""The two contexts that drive the Tensor Unit."""

from collections.abc import Iterable

from accel_emu.layout.mapping import spell
from accel_emu.machine import rules, shuffles, windows
from accel_emu.machine.dm import DmTensor, InDm
from accel_emu.machine.machine import Engine
from accel_emu.machine.shape import DM
from accel_emu.machine.storage import Ref
from accel_emu.machine.tensor import Text, operand
from accel_emu.tensor_unit import fetch
from accel_emu.tensor_unit.flow import Flow, Inputs
from accel_emu.tensor_unit.stream import Stream


class TuContext(Engine):
    """`ctx.main` drives every engine. `ctx.sub` cannot contract, but can copy and fill."""

    def begin(self, view: InDm) -> Stream:
        """Starts a pass over a DM tensor or view."""
        source, flow = self._begin(view)
        return Stream(flow, tuple.__new__(Inputs, (self, source.corner, (fetch.hold(source),), ())))

    def begin_interleaved(self, lhs: InDm, rhs: InDm, *, axis: Text = None) -> Stream:
        """Two views as one, with `lhs` at 0 and `rhs` at 1 of a new axis of size 2."""
        (first, one), (second, other) = self._begin(lhs), self._begin(rhs)
        flow = fetch.interleave(one, other, spell(axis))
        rules.check_same_corner("begin_interleaved", first.corner, second.corner, ("lhs", "rhs"))
        return Stream(flow, Inputs(self, first.corner, (fetch.hold(first), fetch.hold(second)), ()))

    def _begin(self, view: InDm) -> tuple[Ref, Flow]:
        source, machine = windows.read_only(operand(view, DM, "the source of a pass")), self.machine
        machine.check_owns(source.storage.machine, "the source of this pass")
        return source, fetch.begin(machine.geometry, self.name, source.shape, source.storage.dtype)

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
        source = operand(view, DM, "the source of a parallel copy")
        texts = spell(axis), spell(tiled), spell(element)
        return DmTensor(shuffles.copy_slices(source, self, level, indices, texts))
