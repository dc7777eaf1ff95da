"""Tensors and views in HBM. An omitted mapping keeps the source's."""

from collections.abc import Iterable
from typing import Any, Self, overload

from accel_emu.errors import user_site
from accel_emu.layout.dtypes import as_dtype
from accel_emu.layout.mapping import spell
from accel_emu.machine import dm, execute, host, indexed, shuffles, transfers, windows
from accel_emu.machine.machine import Engine, Machine
from accel_emu.machine.shape import DM, HBM, Memory, derive
from accel_emu.machine.tensor import (
    Exportable,
    OnDevice,
    Text,
    Tiled,
    destination,
    machine_of,
    operand,
)


class InHbm(OnDevice):
    """All that reads HBM, which tensors and views can do alike."""

    __slots__ = ()
    memory = HBM

    def view(self) -> "HbmTensorView":
        """A read-only view."""
        return HbmTensorView(windows.read_only(self._ref))

    def reshape(self, *, chip: Text = None, element: Text = None) -> Self:
        """The same bytes under other mappings of the same sizes."""
        return type(self)(windows.reshape(self._ref, spell(chip), spell(element)))

    @overload
    def to_host(
        self, dma: Engine, *, element: Text = None, allow_undefined: bool = False, root: None = None
    ) -> host.HostTensor: ...
    @overload
    def to_host(
        self, dma: Engine, *, element: Text = None, allow_undefined: bool = False, root: int | None
    ) -> host.HostTensor | None: ...
    def to_host(
        self, dma: Engine, *, element: Text = None, allow_undefined: bool = False,
        root: int | None = None,
    ) -> host.HostTensor | None:  # fmt: skip
        """Downloads, on `ctx.pdma`. With `allow_undefined`, undefined cells read as poison.

        Under MPI every rank gets the result, or with `root` that one, and the others None.
        """
        return host.to_host(self._ref, dma, spell(element), allow_undefined, root)

    def to_hbm(self, dma: Engine, *, chip: Text = None, element: Text = None) -> "HbmTensor":
        """Copies into a new layout, on either DMA engine."""
        return HbmTensor(transfers.move(self._ref, dma, "to_hbm", HBM, spell(chip), spell(element)))

    def to_dm(
        self,
        dma: Engine,
        *,
        chip: Text = None,
        cluster: Text = None,
        slice: Text = None,
        element: Text = None,
    ) -> "dm.DmTensor":
        """Loads, on `ctx.tdma`. Parts of axes that the source lacks are broadcast."""
        levels = spell(chip), spell(cluster), spell(slice), spell(element)
        return dm.DmTensor(transfers.move(self._ref, dma, "to_dm", DM, *levels))

    def to_hbm_view(self, dma: Engine, dst: "HbmTensorViewMut") -> None:
        """Copies into a view. If the two overlap, all is read before anything is written."""
        name = "to_hbm_view"
        transfers.move_into(self._ref, dma, name, destination(dst, HBM, name))

    def to_dm_view(self, dma: Engine, dst: "dm.DmTensorViewMut") -> None:
        name = "to_dm_view"
        transfers.move_into(self._ref, dma, name, destination(dst, DM, name))

    def hbm_chip_shuffle(self, dma: Engine, pattern: Iterable[int]) -> "HbmTensor":
        """Chip `i` of the result holds what chip `pattern[i]` holds here."""
        return HbmTensor(shuffles.shuffle(self._ref, dma, "chip", pattern))

    def hbm_cluster_shuffle(self, dma: Engine, pattern: Iterable[int]) -> "HbmTensor":
        """Cuts each chip's elements into one part a cluster; part `i` receives `pattern[i]`."""
        return HbmTensor(shuffles.shuffle(self._ref, dma, "cluster", pattern))

    def dma_gather_scaled(
        self, index: "InHbm", *, cluster: Text = None, slice: Text = None, element: Text = None
    ) -> "dm.DmTensor":
        """Loads the rows at the byte offsets that an i32 tensor in HBM holds."""
        return self._gather("dma_gather_scaled", index, HBM, cluster, slice, element)

    def dma_gather_unscaled(
        self, index: "dm.InDm", *, cluster: Text = None, slice: Text = None, element: Text = None
    ) -> "dm.DmTensor":
        """Loads the rows whose numbers an i32 tensor in DM holds."""
        return self._gather("dma_gather_unscaled", index, DM, cluster, slice, element)

    def _gather(self, name: str, index: OnDevice, memory: Memory, *levels: Text) -> "dm.DmTensor":
        indices = operand(index, memory, f"the index of {name}")
        return dm.DmTensor(indexed.gather(self._ref, indices, name, *map(spell, levels)))


class HbmTensor(InHbm, Exportable):
    """A tensor in HBM, with mappings `chip` and `element`."""

    __slots__ = ()

    @classmethod
    def new(cls, ctx: Machine, dtype: Any, *, chip: Text = None, element: Text = None) -> Self:
        """A tensor whose cells are undefined until they are written. `chip` defaults to `1`."""
        shape = derive(None, HBM, spell(chip), spell(element))
        return cls(execute.new(machine_of(ctx), shape, as_dtype(dtype), user_site()))

    def view_mut(self) -> "HbmTensorViewMut":
        """A view that operations may write through."""
        return HbmTensorViewMut(self._ref)


class HbmTensorView(InHbm, Tiled):
    """A read-only view of HBM."""

    __slots__ = ()

    def pad(self, element: Text) -> Self:
        """The same cells, with more `#` padding after them."""
        return type(self)(windows.repad(self._ref, "pad", spell(element)))


class HbmTensorViewMut(InHbm, Tiled):
    """A view of HBM that operations may write through."""

    __slots__ = ()
    _mutable = True
