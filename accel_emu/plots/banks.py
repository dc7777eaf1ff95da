"""A tile over the banks of shared memory: where each of its vectors lies."""

from typing import Any

import numpy as np

from accel_emu.ir.cube_nodes import BANK_BYTES, BANKS
from accel_emu.layout.dtypes import Array
from accel_emu.layout.traversal import CHUNK
from accel_emu.plots.figures import Target, figure
from accel_emu.tiles.strided_tile import MatrixLayout, StridedTile
from accel_emu.tiles.tensor_map import TensorMap

_LINE = BANKS * BANK_BYTES
_MOST_LINES = 32


def _addresses(x: StridedTile | TensorMap) -> tuple[Array, int]:
    """The first byte of each vector, by row and column, and the bytes in a vector."""
    if isinstance(x, TensorMap):
        walk = x._descriptor.walk
        rows, columns = np.indices((min(walk.rows, _LINE), -(-walk.row_bytes // CHUNK)))
        return walk.swizzle.apply(rows * walk.pitch + columns * CHUNK), CHUNK
    count = min(x.end - x.start, _LINE * _MOST_LINES)
    width = max(1, min(x.stride or count, count))
    offsets = np.arange(count - count % width).reshape(-1, width)
    return x.swizzle.apply(x.start + offsets, x._vector_bytes) * x._vector_bytes, x._vector_bytes


def _turns(addresses: Array, nbytes: int) -> int:
    """For the first column, read by as many units as the banks could serve at once."""
    starts = addresses[: _LINE // max(nbytes, BANK_BYTES), :1]
    words = np.unique((starts + np.arange(nbytes)) // BANK_BYTES)
    return int(np.bincount(words % BANKS, minlength=1).max())


def draw(x: StridedTile | TensorMap, path: Target) -> Any:
    addresses, nbytes = _addresses(x)
    row, column = "row", "column"
    if isinstance(x, StridedTile) and x.layout is MatrixLayout.COL_MAJOR:
        row, column = column, row
    top = int(addresses.min()) // _LINE if addresses.size else 0
    cells = np.full(_MOST_LINES * _LINE, np.nan)
    shown = [(*at, int(addresses[at]) - top * _LINE) for at in np.ndindex(addresses.shape)]
    shown = [each for each in shown if each[2] < cells.size]
    for _, number, start in shown:
        cells[start : start + nbytes] = number
    lines = 1 + max((start for *_, start in shown), default=0) // _LINE
    turns = _turns(addresses, nbytes)
    verdict = f"{turns}-way bank conflicts" if turns > 1 else "no bank conflict"
    title = f"Each {nbytes}-byte vector's {row} and {column}. Reading one {column} has {verdict}."
    with figure(title, 1.1 + 0.22 * lines, path) as made:
        plot, count = made.subplots(), addresses.shape[1]
        plot.imshow(
            cells.reshape(-1, _LINE)[:lines], "Set3" if count <= 12 else "Spectral", vmin=0,
            vmax=max(count, 12), aspect="auto", interpolation="nearest", alpha=0.8,
            extent=(0, BANKS, top + lines - 0.5, top - 0.5),
        )  # fmt: skip
        plot.set(xlabel="bank", ylabel=f"{_LINE}-byte line", xticks=range(0, BANKS + 1, 4))
        plot.locator_params("y", integer=True, min_n_ticks=1)
        for *place, start in shown if nbytes >= BANK_BYTES else ():
            at = (start % _LINE + min(nbytes, _LINE) / 2) / BANK_BYTES, top + start // _LINE
            size = 8 if nbytes > BANK_BYTES else 5.5
            plot.text(*at, "{},{}".format(*place), ha="center", va="center", size=size)
    return made
