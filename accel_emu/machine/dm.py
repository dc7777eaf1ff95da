"""Tensors and views in DM. An omitted mapping keeps the source's."""

from collections.abc import Iterable
from typing import Any, Self

from accel_emu.errors import ReadOnlyError, user_site
from accel_emu.layout.dtypes import as_dtype
from accel_emu.layout.mapping import spell
from accel_emu.machine import execute, hbm, indexed, rules, shuffles, transfers, windows
from accel_emu.machine.machine import Engine, Machine
from accel_emu.machine.shape import DM, HBM, Memory, derive
from accel_emu.machine.tensor import (
    Exportable,
    InSlices,
    OnDevice,
    Text,
    Tiled,
    destination,
    machine_of,
    operand,
)


class InDm(InSlices):
    """All that reads DM, which tensors and views can do alike."""

    __slots__ = ()
    memory = DM

    def view(self) -> "DmTensorView":
        """A read-only view."""
        return DmTensorView(windows.read_only(self._ref))

    def reshape(
        self, *, chip: Text = None, cluster: Text = None, slice: Text = None, element: Text = None
    ) -> Self:
        """The same bytes under other mappings of the same sizes."""
        return type(self)(windows.reshape(self._ref, *map(spell, (chip, cluster, slice, element))))

    def to_hbm(self, dma: Engine, *, chip: Text = None, element: Text = None) -> "hbm.HbmTensor":
        """Stores, on `ctx.tdma`. A store cannot broadcast along an axis."""
        return hbm.HbmTensor(
            transfers.move(self._ref, dma, "to_hbm", HBM, spell(chip), spell(element))
        )

    def to_dm(
        self,
        dma: Engine,
        *,
        chip: Text = None,
        cluster: Text = None,
        slice: Text = None,
        element: Text = None,
    ) -> "DmTensor":
        """Copies into a new layout, on `ctx.tdma`. Chip, cluster and slice keep their sizes."""
        levels = spell(chip), spell(cluster), spell(slice), spell(element)
        return DmTensor(transfers.move(self._ref, dma, "to_dm", DM, *levels))

    def to_dm_pcopy(self, sub: Engine, *, slice: Text = None, element: Text = None) -> "DmTensor":
        """Copies into a new layout, on `ctx.sub`."""
        levels, roles = (None, None, spell(slice), spell(element)), ("the source", "the result")
        rules.check_same_corner("to_dm_pcopy", self._ref.corner, (0, 0), roles)
        return DmTensor(transfers.move(self._ref, sub, "to_dm_pcopy", DM, *levels))

    def to_hbm_view(self, dma: Engine, dst: "hbm.HbmTensorViewMut") -> None:
        self._into("to_hbm_view", dma, dst, HBM)

    def to_dm_view(self, dma: Engine, dst: "DmTensorViewMut") -> None:
        """Copies into a view. If the two overlap, all is read before anything is written."""
        self._into("to_dm_view", dma, dst, DM)

    def to_dm_view_pcopy(self, sub: Engine, dst: "DmTensorViewMut") -> None:
        """As `to_dm_view`, on `ctx.sub`, within each cluster and with no broadcast."""
        self._into("to_dm_view_pcopy", sub, dst, DM)

    def _into(self, name: str, engine: Engine, dst: OnDevice, memory: Memory) -> None:
        transfers.move_into(self._ref, engine, name, destination(dst, memory, name))

    def dm_chip_shuffle(self, dma: Engine, pattern: Iterable[int]) -> "DmTensor":
        """Chip `i` of the result holds what chip `pattern[i]` holds here."""
        return DmTensor(shuffles.shuffle(self._ref, dma, "chip", pattern))

    def dm_cluster_shuffle(self, dma: Engine, pattern: Iterable[int]) -> "DmTensor":
        """On every chip, cluster `i` of the result holds what cluster `pattern[i]` holds here."""
        return DmTensor(shuffles.shuffle(self._ref, dma, "cluster", pattern))

    def dma_scatter(self, index: "hbm.InHbm", output: "hbm.InHbm", *, key: Text = None) -> None:
        """Stores rows at the byte offsets that an i32 tensor in HBM holds; the last duplicate wins.

        `key` is the part of this tensor that the index runs over, by default all of the index.
        """
        self._scatter("dma_scatter", index, HBM, output, key)

    def dma_scatter_unscaled(self, index: "InDm", output: "hbm.InHbm", *, key: Text = None) -> None:
        """As `dma_scatter`, with row numbers from an i32 tensor in DM."""
        self._scatter("dma_scatter_unscaled", index, DM, output, key)

    def _scatter(
        self, name: str, index: OnDevice, memory: Memory, output: OnDevice, key: Text
    ) -> None:
        indices = operand(index, memory, f"the index of {name}")
        indexed.scatter(self._ref, indices, destination(output, HBM, name), name, spell(key))


class DmTensor(InDm, Exportable):
    """A tensor in DM, with mappings `chip`, `cluster`, `slice` and `element`."""

    __slots__ = ()

    @classmethod
    def new(
        cls,
        ctx: Machine,
        dtype: Any,
        *,
        chip: Text = None,
        cluster: Text = None,
        slice: Text = None,
        element: Text = None,
    ) -> Self:
        """A tensor whose cells are undefined until they are written. `chip` defaults to `1`."""
        shape = derive(None, DM, *map(spell, (chip, cluster, slice, element)))
        return cls(execute.new(machine_of(ctx), shape, as_dtype(dtype), user_site()))

    def view_mut(self) -> "DmTensorViewMut":
        """A view that operations may write through."""
        return DmTensorViewMut(self._ref)


class _DmView(InDm, Tiled):
    __slots__ = ()

    def cluster_tile(
        self, start: int, *, index: Text = None, length: int = 1, cluster: Text = None
    ) -> Self:
        """A tile of the clusters. `index` defaults to the whole cluster mapping."""
        return self._tile("cluster", start, index, length, cluster)

    def memset(self, value: Any, sub: Engine) -> None:
        """Fills every live cell of a mutable view, on `ctx.sub`."""
        transfers.memset(destination(self, DM, "memset"), value, sub)

    def slice_tile(
        self, start: int, *, index: Text = None, length: int = 1, slice: Text = None
    ) -> Self:
        """A tile of a read-only view's slices. `index` defaults to the whole slice mapping."""
        if self._mutable:
            raise ReadOnlyError("a tile of slices can only be read; take it from view()")
        return self._tile("slice", start, index, length, slice)


class DmTensorView(_DmView):
    """A read-only view of DM."""

    __slots__ = ()

    def pad(self, element: Text) -> Self:
        """The same cells, with more `#` padding after them."""
        return type(self)(windows.repad(self._ref, "pad", spell(element)))

    def unpad(self, element: Text) -> Self:
        """The same cells, with less `#` padding after them."""
        return type(self)(windows.repad(self._ref, "unpad", spell(element)))


class DmTensorViewMut(_DmView):
    """A view of DM that operations may write through."""

    __slots__ = ()
    _mutable = True
