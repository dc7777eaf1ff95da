"""What both back ends take to launch a cube kernel, and how they report a deadlock."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple, TypeAlias

from accel_emu.errors import DeadlockError, Site
from accel_emu.ir.cube_nodes import CubeKernel

Dim: TypeAlias = tuple[int, int, int]


class Grid(NamedTuple):
    counts: Dim
    cubes: int
    chip: int | None  # None if the launch has no HBM tensor


class DriverMap(NamedTuple):
    """A tensor map as the driver is told it, but outermost first. Strides count bytes."""

    dtype: str  # its name, or "tf32"
    shape: Sequence[int]
    strides: Sequence[int]
    elem_stride: Sequence[int]
    interleave: int
    swizzle: int  # bytes, or 0
    nan_fill: bool
    tile_size: Sequence[int]  # empty for im2col, which has the rest
    lower: Sequence[int] = ()
    upper: Sequence[int] = ()
    channels: int = 0
    pixels: int = 0


class Waiter(NamedTuple):
    """Units of one cube that wait for the same thing."""

    units: tuple[int, ...]
    site: Site
    kind: str  # "barrier", "sync_cube" or "atomic"
    barrier: str | None = None
    parity: int = 0
    pending: int = 0  # arrivals
    expected: int = 0  # bytes in this phase
    delivered: int = 0

    def __str__(self) -> str:
        who = f"{units_text(self.units)} wait{'s' * (len(self.units) == 1)} at {self.site}"
        if self.kind == "sync_cube":
            return f"{who} for the rest of the cube to reach that sync_cube"
        if self.kind == "atomic":
            return f"{who} for an atomic to change"
        arrivals = f"{self.pending} arrival{'s' * (self.pending != 1)} pending"
        if self.expected == self.delivered:
            nbytes = "no bytes outstanding"
        else:
            nbytes = f"expects {self.expected:,} bytes, but the copies delivered {self.delivered:,}"
        return (
            f"{who} for parity {self.parity} of {self.barrier}, which has {arrivals} and {nbytes}"
        )


def units_text(units: Sequence[int]) -> str:
    runs = [[u for _, u in run] for _, run in groupby(enumerate(units), lambda x: x[1] - x[0])]
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs]
    listed = ", ".join(parts if len(parts) < 6 else [*parts[:3], "...", parts[-1]])
    return f"unit{'s' * (len(units) > 1)} {listed}"


def position(number: int, dim: Dim) -> Dim:
    return number % dim[0], number // dim[0] % dim[1], number // (dim[0] * dim[1])


def cube_text(grid: Grid, cube: int) -> str:
    chip = "" if grid.chip is None else f"chip {grid.chip}, "
    return f"{chip}cube {position(cube, grid.counts)}"


def fault(
    kernel: CubeKernel, grid: Grid, number: int, cube: int, unit: int, facts: Sequence[int]
) -> Exception:
    error = kernel.faults[number](f"{cube_text(grid, cube)}, unit {unit}", facts)
    error.__dict__.update(chip=grid.chip, cube=position(cube, grid.counts), unit=unit)
    return error


def _advice(waiters: Sequence[Waiter]) -> str:
    if any(each.expected != each.delivered for each in waiters):
        return "make the expected bytes equal those that the copies deliver"
    if any(each.kind == "barrier" for each in waiters):
        return "each phase needs as many arrivals as the barrier's count; check the trip counts too"
    if any(each.kind == "atomic" for each in waiters):
        return "no unit that is running will change it"
    return "every unit that has not returned must reach the same sync_cube"


def deadlock(grid: Grid, cube: int, waiters: Sequence[Waiter], advice: str = "") -> DeadlockError:
    units: dict[Waiter, list[int]] = {}
    for waiter in waiters:
        units.setdefault(waiter._replace(units=()), []).extend(waiter.units)
    joined = [waiter._replace(units=tuple(sorted(each))) for waiter, each in units.items()]
    joined.sort(key=lambda each: (each.kind == "sync_cube", each.units))
    lines = [
        f"{cube_text(grid, cube)} can never go on",
        *map(str, joined),
        advice or _advice(joined),
    ]
    return DeadlockError(
        "\n  ".join(lines),
        joined[0].site,
        waiters=joined,
        chip=grid.chip,
        cube=position(cube, grid.counts),
    )
