"""Box moves between HBM and the slices of DM."""

from functools import lru_cache
from typing import Any

import numpy as np

from accel_emu.backend.base import Repeats
from accel_emu.errors import ArgumentError, HardwareRuleError, MappingError
from accel_emu.layout import regions
from accel_emu.layout.dtypes import NAMES
from accel_emu.layout.nest import clip, divide
from accel_emu.layout.plan import live_boxes
from accel_emu.machine import holes, rules
from accel_emu.machine.dm import DmTensorViewMut, InDm
from accel_emu.machine.dma import ShuffleEngine
from accel_emu.machine.machine import check_engine
from accel_emu.machine.shape import DM, Shape
from accel_emu.machine.storage import Ref
from accel_emu.machine.tensor import destination, operand
from accel_emu.tiles import coordinates, mover
from accel_emu.tiles.strided import Stored
from accel_emu.tiles.tensor_map import TensorMap


class DmaContext(ShuffleEngine):
    """`ctx.pdma` joins the host and HBM, `ctx.tdma` HBM and DM. Both copy within HBM."""

    def tma_load(
        self, tmap: TensorMap, view: DmTensorViewMut, coords: Any, offsets: Any = None
    ) -> None:
        """Gives each live slice its own boxes, one after another, on every chip.

        `coords` is [cluster, slice, box, rank], and an im2col map's `offsets` likewise.
        """
        destination(view, DM, "tma_load")
        self._move_boxes("tma_load", tmap, view, coords, offsets, None)

    def tma_store(
        self, tmap: TensorMap, view: InDm, coords: Any, *, reduce: str | None = None
    ) -> None:
        """Stores each live slice's boxes. Overlapping ones apply in the order of `coords`."""
        operand(view, DM, "the source of tma_store")
        self._move_boxes("tma_store", tmap, view, coords, None, reduce)

    def _tensor_of(self, tmap: TensorMap, view: InDm, name: str) -> Stored:
        check_engine(self, view._ref.storage.machine, name, ("tdma",))
        tensor = tmap._tensor if isinstance(tmap, TensorMap) else None
        if not isinstance(tensor, Stored) or not tensor.ref:
            raise ArgumentError(f"{name} takes the TensorMap of an HBM tensor first, not {tmap!r}")
        self.machine.check_owns(tensor.ref.storage.machine, f"the tensor map of {name}")
        if tensor.dtype != view.dtype:
            raise HardwareRuleError(
                f"{name} does not convert, but HBM holds {NAMES[tensor.dtype]} and DM holds "
                f"{NAMES[view.dtype]}"
            )
        chips = [each.with_plain_padding() for each in (tensor.ref.shape["chip"], view.chip)]
        if not chips[0].equivalent(chips[1]):
            raise MappingError(
                f"{name} works within each chip, but HBM has chip `{chips[0]}` and DM has "
                f"`{chips[1]}`; give both one mapping"
            )
        roles = "the tensor", "the DM view"
        rules.check_same_corner(name, tensor.ref.corner, view._ref.corner, roles)
        return tensor

    def _move_boxes(
        self, name: str, tmap: TensorMap, view: InDm, coords: Any, offsets: Any, reduce: str | None
    ) -> None:
        tensor, ref, store = self._tensor_of(tmap, view, name), view._ref, name == "tma_store"
        prepared, described = tmap._store(reduce) if store else tmap._load, tmap._descriptor
        stages, walk = Stored(view, f"the DM view of {name}"), described.walk
        given = coordinates.read(described, coords, offsets, ["cluster", "slice", "box"])
        grid = (*stages.live.shape[1:], given[0].shape[2])
        coords, offsets = (coordinates.spread(x, (*grid, x.shape[3]), "coords") for x in given)
        cells = grid[2] * tmap.staged_size
        if cells > _live_prefix(ref.shape):
            raise MappingError(
                f"{name} stages {grid[2]} boxes of {tmap.staged_size} cells in each slice, but "
                f"element `{view.element}` does not start with {cells} live ones"
            )
        if not store:
            rules.check_window_start(self.machine.geometry, ref.shape, ref.start, view.dtype)
        slices = np.arange(grid[0] * grid[1]).reshape(*grid[:2], 1)
        staged = slices * stages.pitch + np.arange(grid[2]) * walk.staged_bytes

        launches = []
        for chip, count in mover.runs(stages.held):
            live = (x[stages.live[chip]] for x in (coords, offsets, staged[..., None]))
            starts, shifts, at = (x.reshape(x.shape[0] * grid[2], x.shape[2]) for x in live)
            boxes = coordinates.boxes(tensor.backend, described, starts, shifts, at[:, 0], store)
            launches.append((chip, count, boxes))
        self.machine.use(ref.storage.lease)
        is_whole = not (store or walk.has_gaps or tensor.has_holes)
        steps = tensor.pitch, stages.pitch * slices.size
        for chip, count, boxes in launches:
            part = Repeats(count, *steps), (chip * steps[0], chip * steps[1])
            if not is_whole:
                mover.follow_holes(prepared[0], boxes, tensor, stages, *part)
            mover.launch(prepared, boxes, tensor, stages, *part)
        if is_whole:
            _mark_defined(ref, cells)
        used, chips = int(stages.live.sum()), int(stages.live.any(axis=(1, 2)).sum())
        mover.record(name, prepared[0], used * grid[2], chips, tensor.ref, ref, used // chips)


@lru_cache(maxsize=1024)
def _live_prefix(shape: Shape) -> int:
    element = shape["element"]
    padding = regions.subtract([regions.interval(0, element.size)], live_boxes(element.digits))
    return min((box.offsets[0] for box in padding), default=element.size)


def _mark_defined(ref: Ref, cells: int) -> None:
    """The first cells of each live slice."""
    if (storage := ref.storage).holes:
        in_slice = divide((box.select(0, 0) for box in ref.shape.live), 1, ref.shape.pitch)
        written = tuple(regions.boxes(clip(in_slice, 1, cells)[0], 0))
        storage.holes = holes.write(storage.holes, storage.shape.size, written, (), ref.start)
