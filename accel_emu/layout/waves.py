"""Orders boxes that overlap, so that those of one wave can be stored in parallel."""

import itertools
from collections.abc import Sequence

import numpy as np

from accel_emu.layout.dtypes import Array


def waves(corners: Array, extents: Sequence[int]) -> list[Array] | None:
    """The numbers of each wave's boxes, or None if none overlap. `corners` is [box, dimension].

    Of two boxes that overlap, the later is in a later wave.
    """
    if len(corners) < 2:
        return None
    numbers = _on_a_grid(corners, extents)
    if numbers is None:
        numbers = _anywhere(corners, extents)
    if not numbers.any():
        return None
    order = np.argsort(numbers, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1)


def _on_a_grid(corners: Array, extents: Sequence[int]) -> Array | None:
    """Each box's wave, if any two boxes either coincide or are apart."""
    keys = np.zeros(len(corners), np.int64)
    for column, extent in zip(corners.T, extents, strict=True):
        # A sort is dear, and boxes that tile a tensor need none.
        offsets = column - column.min()
        cells = offsets // extent
        if not np.array_equal(cells * extent, offsets):
            places, cells = np.unique(offsets, return_inverse=True)
            if (np.diff(places) < extent).any():
                return None
        span = int(cells.max()) + 1
        if (int(keys.max()) + 1) * span >= 2**63:
            return None
        keys *= span
        keys += cells
    if (keys[1:] > keys[:-1]).all() or np.diff(np.sort(keys)).all():
        return np.zeros(len(keys), bool)
    order = np.argsort(keys, kind="stable")
    is_new = np.append(True, np.diff(keys[order]) != 0)
    ranks = np.arange(len(corners))
    numbers = np.empty_like(ranks)
    numbers[order] = ranks - np.maximum.accumulate(ranks * is_new)
    return numbers


def _anywhere(corners: Array, extents: Sequence[int]) -> Array:
    """Boxes that touch the same cell of a box-sized grid are taken to overlap."""
    sizes = np.array(extents)
    lows, highs = (corners // sizes).tolist(), ((corners + sizes - 1) // sizes).tolist()
    latest: dict[tuple[int, ...], int] = {}
    numbers = []
    for low, high in zip(lows, highs, strict=True):
        cells = list(itertools.product(*map(set, zip(low, high, strict=True))))
        numbers.append(1 + max(latest.get(cell, -1) for cell in cells))
        latest.update(dict.fromkeys(cells, numbers[-1]))
    return np.array(numbers)
