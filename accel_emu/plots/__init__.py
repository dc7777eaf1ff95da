"""Pictures of layouts and timelines. They need matplotlib, which is imported on first use."""

from typing import Any

from accel_emu.errors import ArgumentError
from accel_emu.layout.mapping import Mapping
from accel_emu.machine.host import HostTensor
from accel_emu.machine.tensor import OnDevice
from accel_emu.plots import banks, placements
from accel_emu.plots.figures import Target
from accel_emu.tiles.strided_tile import StridedTile
from accel_emu.tiles.tensor_map import TensorMap


def plot(x: Any, path: Target = None) -> Any:
    """Draws where the cells of a tensor or a mapping lie, or the banks of a tile or a tensor map.

    Saves the picture if there is a path, and gives matplotlib's figure.
    """
    if isinstance(x, OnDevice):
        _, shape, start, *_ = x._ref
        return placements.draw(repr(x), shape.stored, path, int(start - start % shape.pitch))
    if isinstance(x, Mapping | HostTensor):
        return placements.draw(
            repr(x), {"element": x if isinstance(x, Mapping) else x.element}, path
        )
    if isinstance(x, StridedTile | TensorMap):
        return banks.draw(x, path)
    if hasattr(x, "critical_path"):
        return x.plot(path)
    raise ArgumentError(
        "plot takes a tensor, a view, a mapping, a StridedTile, a TensorMap or a profile, "
        f"not a {type(x).__name__}"
    )
