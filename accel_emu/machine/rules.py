"""The hardware's rules for tensors and moves. They touch no data."""

import math
from functools import lru_cache
from typing import NoReturn

from accel_emu.errors import CapacityError, HardwareRuleError
from accel_emu.layout.digits import all_digits
from accel_emu.layout.dtypes import BITS, NAMES, DType, byte_size
from accel_emu.layout.expression import Axis, Operation, Padding, pair, terms_of
from accel_emu.layout.nest import divide
from accel_emu.layout.plan import Plan, first_copy, live_count
from accel_emu.machine.machine import Geometry
from accel_emu.machine.shape import SPATIAL, Memory, Shape


def choices(numbers: tuple[int, ...] | list[int]) -> str:
    *others, last = numbers
    return f"{', '.join(map(str, others))} or {last}" if others else str(last)


def check_levels(geometry: Geometry, shape: Shape) -> None:
    for level, allowed in geometry.sizes.items():
        if (mapping := shape.levels.get(level)) and mapping.size not in allowed:
            fits = next((n for n in allowed if n > mapping.size), None)
            mend = (
                f'pad it: {level}="{mapping.apply("#", fits)}"' if fits else "move a part inwards"
            )
            owner = f"a context of {geometry.chips}" if level == "chip" else "the chip"
            raise HardwareRuleError(
                f"{level} `{mapping}` has size {mapping.size}, but {geometry.owner or owner} takes "
                f"{choices(allowed)}; {mend}"
            )


@lru_cache(maxsize=8192)
def footprint(geometry: Geometry, shape: Shape, dtype: DType) -> int:
    """The bytes that a tensor takes in one chip's HBM or in one slice, if it may exist at all."""
    spec = geometry.spec
    check_levels(geometry, shape)
    inner = [mapping.size for level, mapping in shape.levels.items() if level not in SPATIAL]
    if inner[-1] * BITS[dtype] % 8:
        raise HardwareRuleError(
            f"{NAMES[dtype]} values are packed two to a byte, but `{shape['element']}` has "
            f"{inner[-1]}; pad it to an even size"
        )
    nbytes = byte_size(dtype, math.prod(inner))
    capacity = {
        Memory.HBM: spec.hbm_bytes,
        Memory.DM: spec.dm_bytes,
        Memory.TRF: spec.trf_bytes,
        Memory.VRF: spec.vrf_bytes,
    }[shape.memory]
    if nbytes > capacity:
        unit = "chip" if shape.memory is Memory.HBM else "slice"
        raise CapacityError(
            f"{shape.memory.label} holds {capacity:,} bytes a {unit}, but {NAMES[dtype]} with "
            f"{shape} needs {nbytes:,}, padding included; spread it over more {unit}s, or tile it",
            needed=nbytes,
            capacity=capacity,
        )
    return nbytes


def check_level_sizes(source: Shape, destination: Shape, operation: str) -> None:
    for level in SPATIAL:
        old, new = source.levels.get(level), destination.levels.get(level)
        if old and new and old.size != new.size:
            raise HardwareRuleError(
                f"{operation} keeps the size of each level, but {level} goes from `{old}` "
                f"({old.size}) to `{new}` ({new.size}); pad the smaller one"
            )


def broadcast_axes(source: Shape, destination: Shape) -> list[str]:
    """The axes of which the destination has more than the source."""
    if live_count(first_copy(destination.digits)) <= live_count(first_copy(source.digits)):
        return []

    def parts(shape: Shape, axis: Axis) -> int:
        return math.prod(digit.live for digit in all_digits(shape.digits) if digit.base == axis)

    grown = [axis for axis in destination.axes if parts(destination, axis) > parts(source, axis)]
    return [axis.name for axis in grown or destination.axes]


def check_store(source: Shape, destination: Shape, operation: str) -> None:
    if axes := broadcast_axes(source, destination):
        raise HardwareRuleError(
            f"{operation} would broadcast along {', '.join(axes)}: the destination ({destination}) "
            f"has a part that the source ({source}) lacks, and a store to HBM fills one copy "
            "only; broadcast in DM first, or store to a tile",
            axes=axes,
        )


def check_no_broadcast(source: Shape, destination: Shape, operation: str) -> None:
    axes = broadcast_axes(source, destination)
    if axes or live_count(destination.digits) > live_count(source.digits):
        raise HardwareRuleError(
            f"{operation} writes each cell once and cannot broadcast, but the destination "
            f"({destination}) repeats the source ({source}) along "
            f"{', '.join(axes) or 'a bare number'}; make that part padding, as in `1 # n`",
            axes=axes,
        )


def is_overwritable(shape: Shape, slice_number: int, start: int, stop: int) -> bool:
    """Whether a burst may run on through these positions of a slice."""
    first, ends = slice_number * shape.pitch, (start, stop - 1) if start < stop else ()
    return stop <= shape.pitch and all(shape.mapping.map(first + at) is Padding.TOP for at in ends)


def check_bursts(
    geometry: Geometry, plan: Plan, destination: Shape, dtype: DType, operation: str
) -> None:
    """DM is written in whole, aligned words, so every burst must start and end on one."""
    word = max(1, geometry.spec.write_bytes * 8 // BITS[dtype])
    element = destination.stored["element"]

    def refuse(problem: str) -> NoReturn:
        *outer, inner = terms_of(element.expression)
        size = inner.size + -inner.size % word
        if size > inner.size:
            mend = f'pad its innermost term: element="{pair(*outer, Operation(inner, "#", size))}"'
        else:
            mend = (
                f"keep at least {word} cells innermost on both sides (transpose from HBM to HBM "
                f'first), or give each cell a word of its own: element="{element}, 1 # {word}"'
            )
        raise HardwareRuleError(
            f"{operation} into element `{element}` of {NAMES[dtype]}: {problem}, but DM is "
            f"written in aligned {geometry.spec.write_bytes}-byte words; {mend}"
        )

    def in_bytes(cells: int) -> str:
        return f"{cells * BITS[dtype] / 8:g} bytes"

    # A third column keeps the slices apart: a burst never runs from one into the next.
    in_slice = [nest.select(0, 1).append() for nest in plan.nests]
    for nest in divide(in_slice, 0, element.size, {2: 1}):
        start, _, number = nest.offsets
        loops = [loop for loop in reversed(nest.merged().loops) if loop.strides[0]]
        burst = 1
        while loops and (burst % word or any(loop.strides[0] % word for loop in loops)):
            extent, (stride, source_stride, slices) = loops[0]
            gap_is_free = is_overwritable(destination, number, start + burst, start + stride)
            if slices or stride != source_stride or not gap_is_free:
                break
            burst += (extent - 1) * stride
            loops.pop(0)
        for stride in (loop.strides[0] for loop in loops):
            if stride % word:
                refuse(f"bursts of {in_bytes(burst)} start {in_bytes(stride)} apart")
        if start % word:
            refuse(f"a burst starts {in_bytes(start)} into the slice's tensor")
        if not is_overwritable(destination, number, start + burst, start + burst + -burst % word):
            refuse(f"each burst is {in_bytes(burst)} long")


def check_window_start(geometry: Geometry, shape: Shape, start: int, dtype: DType) -> None:
    bits, word = start % shape.pitch * BITS[dtype], geometry.spec.write_bytes
    if bits % (8 * word):
        raise HardwareRuleError(
            f"the destination tile starts {bits / 8:g} bytes into its tensor, but DM is written "
            f"in aligned {word}-byte words; start it at a multiple of "
            f"{max(1, 8 * word // BITS[dtype])} cells"
        )


def check_same_corner(
    operation: str, first: tuple[int, ...], second: tuple[int, ...], roles: tuple[str, str]
) -> None:
    """Tiles with equal mappings can still lie on different chips, clusters or slices."""
    for level, one, other in zip(SPATIAL, first, second, strict=False):
        if one != other:
            raise HardwareRuleError(
                f"{operation} works within each {level}, but {roles[0]} starts at {level} {one} "
                f"and {roles[1]} at {level} {other}; move the tile by DMA first"
            )


def check_same_clusters(source: Shape, destination: Shape, operation: str) -> None:
    for level in ("chip", "cluster"):
        one, other = (shape[level].with_plain_padding() for shape in (source, destination))
        if not one.equivalent(other):
            raise HardwareRuleError(
                f"{operation} works within each {level}, but it would turn {level} `{one}` "
                f"into `{other}`; use to_dm_view on ctx.tdma"
            )
