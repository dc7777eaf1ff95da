"""Moves in which each chip or cluster reads from a place of its own."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from accel_emu.errors import (
    ArgumentError,
    HardwareRuleError,
    MappingError,
    ShufflePatternError,
    user_site,
)
from accel_emu.layout import regions
from accel_emu.layout.digits import find_run, size_of, split
from accel_emu.layout.dtypes import DType, byte_size
from accel_emu.layout.expression import Padding
from accel_emu.layout.mapping import Spelling
from accel_emu.layout.nest import Nest, clip, divide
from accel_emu.layout.plan import Plan
from accel_emu.layout.regions import Box
from accel_emu.machine import execute, rules, windows
from accel_emu.machine.holes import Origin, holes_in
from accel_emu.machine.machine import Engine, Geometry, check_engine, integer
from accel_emu.machine.ranks.moves import crossing
from accel_emu.machine.shape import Memory, Shape, plan_between, read_beside, shape_of
from accel_emu.machine.storage import Ref, addressed
from accel_emu.machine.trace import move_of
from accel_emu.machine.transfers import engines_between, route


class _Parts(NamedTuple):
    """A plan cut by chip or cluster, with each part's source displaced."""

    plan: Plan
    numbered: Plan  # the plan before displacement; column 2 numbers the parts
    missing: tuple[Box, ...]  # destination cells whose source is padding


def _displace(plan: Plan, stride: int, shifts: Sequence[int], live: Sequence[Box]) -> _Parts:
    nests = [nest.append().append({0: 1}) for nest in plan.nests]
    nests = divide(divide(nests, 3, stride * len(shifts)), 3, stride, {2: 1})
    rest = numbered = [nest.select(0, 1, 2) for nest in nests]
    moved: list[Nest] = []
    for number, shift in enumerate(shifts):
        part, rest = clip(rest, 2, number + 1)
        moved += (nest.select(0, 1).shift(1, shift) for nest in part)
    found: list[Nest] = []
    for box in live:
        inside, moved = regions.partition(moved, 1, box)
        found += (nest.merged() for nest in inside)
    return _Parts(Plan(tuple(found)), Plan(tuple(numbered)), tuple(regions.boxes(moved, 0)))


def _run(source: Ref, parts: _Parts, shape: Shape, engine: Engine, operation: str) -> Ref:
    storage, site = source.storage, user_site()
    machine, dtype = storage.machine, storage.dtype
    room = execute.reserve(machine, shape, dtype)
    # Replicas within a part stay replicas; the parts themselves may now differ.
    if across := crossing(source, parts.plan, shape, 0, operation, site):
        result = execute.receive(across, source, parts.numbered, shape, site)
    else:
        placement = execute.compact(addressed(parts.numbered, [source])[0], shape)
        result = execute.produce([source], parts.plan, shape, dtype, site, placement=placement)
    if parts.missing and machine.check:
        origin = Origin(f"padding, which the {operation} at {site} moved into a live cell", site)
        result.holes = (
            *(across.holes if across else source.holes(parts.plan)),
            *holes_in(parts.missing, origin),
        )
    ref = execute.settle(result, room, storage.lease)
    way, nbytes = route(shape.memory, shape.memory), byte_size(dtype, parts.plan.cells)
    work = move_of(parts.plan, shape, source.shape, dtype)
    machine.trace.record(operation, engine.name, way, nbytes, site, work, ref, source)
    return ref


def _numbers(values: Iterable[int], count: int, level: str, what: str) -> tuple[int, ...]:
    try:
        numbers = tuple(integer(value, what) for value in values)
    except (TypeError, ArgumentError):
        raise ShufflePatternError(f"{what} must be a list of integers, not {values!r}") from None
    if len(numbers) != count:
        raise ShufflePatternError(
            f"{what} {list(numbers)} has {len(numbers)} entries, but the tensor has {count} "
            f"{level}s; give one for each"
        )
    return numbers


@lru_cache(maxsize=1024)
def _plan_shuffle(
    geometry: Geometry,
    shape: Shape,
    dtype: DType,
    stride: int,
    pattern: tuple[int, ...],
    operation: str,
) -> tuple[_Parts, Shape]:
    result = shape_of(shape.memory, shape.stored)
    if shape.memory is Memory.DM:
        rules.check_bursts(geometry, shape.identity, result, dtype, operation)
    shifts = [(source - destination) * stride for destination, source in enumerate(pattern)]
    return _displace(shape.identity, stride, shifts, shape.live), result


def shuffle(source: Ref, engine: Engine, level: str, pattern: Iterable[int]) -> Ref:
    """`pattern[destination]` is the chip or cluster that the destination reads."""
    shape, machine = source.shape, source.storage.machine
    operation = f"{shape.memory.label.lower()}_{level}_shuffle"
    check_engine(engine, machine, operation, engines_between(shape.memory, shape.memory))
    if level in shape.levels:
        count, stride = shape[level].size, shape.stride(level)
    else:
        count, stride = machine.spec.clusters, shape.pitch // machine.spec.clusters
        if shape.pitch % count:
            raise HardwareRuleError(
                f"{operation} cuts a chip's elements into {count} equal parts, but "
                f"`{shape['element']}` has {shape.pitch}; pad it to a multiple of {count}"
            )
    sources = _numbers(pattern, count, level, "the shuffle pattern")
    if not 0 <= min(sources) <= max(sources) < count:
        raise ShufflePatternError(
            f"the shuffle pattern {list(sources)} names a {level} outside 0 to {count - 1}; "
            "pattern[destination] is the source"
        )
    dtype = source.storage.dtype
    parts, result = _plan_shuffle(machine.geometry, shape, dtype, stride, sources, operation)
    return _run(source, parts, result, engine, operation)


@lru_cache(maxsize=1024)
def _plan_slices(
    geometry: Geometry,
    shape: Shape,
    dtype: DType,
    level: str,
    indices: tuple[int, ...],
    texts: tuple[Spelling | None, Spelling | None, Spelling | None],
) -> tuple[_Parts, Shape]:
    operation, old = f"parallel_copy_{level}_slice", shape["element"]
    found = windows.window(shape, "element", texts[0], 1, texts[1], Padding.TOP)
    run = find_run(old.digits, found.along.digits) if found.along.digits else None
    if run and size_of(run[0]) > 1:
        raise MappingError(f"{operation} needs `{found.along}` outermost in element `{old}`")
    (element,) = read_beside(shape, texts[2])
    inner = split(old.digits, found.stride) if found.along.digits else None
    element = element or (old.with_digits(inner[1]) if inner else old)
    result = shape_of(Memory.DM, shape.levels | {"element": element})
    plan = plan_between(found.shape, result, operation)
    rules.check_no_broadcast(found.shape, result, operation)
    rules.check_bursts(geometry, plan, result, dtype, operation)
    shifts = [index * found.stride for index in indices]
    return _displace(plan, result.stride(level), shifts, shape.live), result


def copy_slices(
    source: Ref,
    engine: Engine,
    level: str,
    indices: Iterable[int],
    texts: tuple[Spelling | None, Spelling | None, Spelling | None],
) -> Ref:
    """Each chip or cluster keeps its own index along an axis.

    `texts` are the axis, the element mapping of one index's tile, and that of the result.
    """
    shape, storage = source.shape, source.storage
    operation = f"parallel_copy_{level}_slice"
    check_engine(engine, storage.machine, operation, ("sub",))
    rules.check_same_corner(operation, source.corner, (0, 0), ("the source", "the result"))
    chosen = _numbers(indices, shape[level].size, level, "the list of indices")
    found = windows.window(shape, "element", texts[0], 1, texts[1], Padding.TOP)
    for index in chosen:
        windows.check_range(found, source, index, 1)
    geometry = storage.machine.geometry
    parts, result = _plan_slices(geometry, shape, storage.dtype, level, chosen, texts)
    return _run(source, parts, result, engine, operation)
