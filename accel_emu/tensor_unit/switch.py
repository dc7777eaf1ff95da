"""The Switch engine moves packets between the slices of a ring."""

import math
from dataclasses import astuple, dataclass, fields
from typing import ClassVar, NoReturn

import numpy as np

from accel_emu.errors import ArgumentError, HardwareRuleError, MappingError
from accel_emu.layout.digits import normalize
from accel_emu.layout.expression import Axis, axes_of, terms_of
from accel_emu.layout.mapping import Mapping, Spelling, concatenate, read
from accel_emu.layout.plan import plan_move
from accel_emu.layout.regions import listed
from accel_emu.machine.machine import integer
from accel_emu.machine.shape import Shape, read_beside
from accel_emu.tensor_unit.flow import Flow
from accel_emu.tensor_unit.rules import agreed, stage


@dataclass(frozen=True)
class _Config:
    """Each class names the parts of Slice and Time, outermost first, before and after.

    A part's size is the field of its name, or what the others leave. Capitals are copies.
    """

    before: ClassVar = "slice2 slice1 slice0", "time"
    after: ClassVar = before

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, integer(getattr(self, field.name), field.name))

    def __repr__(self) -> str:
        values = ", ".join(f"{field.name}={getattr(self, field.name)}" for field in fields(self))
        return f"SwitchConfig.{type(self).__name__}({values})"


@dataclass(frozen=True, repr=False)
class _Ring(_Config):
    slice1: int
    slice0: int


class SwitchConfig:
    """A ring has `slice1 * slice0` slices. docs/tensor-unit.md gives each one's mappings."""

    class Forwarding(_Config):
        before = after = "slice2", "time"

    FORWARDING = Forwarding()

    @dataclass(frozen=True, repr=False)
    class Broadcast01(_Ring):
        time0: int
        before = _Ring.before[0], "time time0"
        after = "slice2 SLICE1 SLICE0", "time slice1 time0 slice0"

    class Broadcast1(_Ring):
        after = "slice2 SLICE1 slice0", "time slice1"

    class Transpose(_Ring):
        after = "slice2 slice0 slice1", "time"

    @dataclass(frozen=True, repr=False)
    class InterTranspose(_Ring):
        time0: int
        before = _Ring.before[0], "time time1 time0"
        after = "slice2 time1 slice0", "time time0 slice1"

    class TransposedBroadcast1(_Ring):
        after = "slice2 SLICE0 slice1", "time slice0"

    @dataclass(frozen=True, repr=False)
    class CustomBroadcast(_Config):
        ring_size: int


def _parts(mapping: Mapping, sizes: list[int]) -> list[tuple[Mapping, int]]:
    """A mapping cut into parts of these sizes, each with its stride."""
    strides = [math.prod(sizes[at + 1 :]) for at in range(len(sizes))]
    cuts = zip(strides, sizes, strict=True)
    return [(mapping.apply("/", stride).apply("%", size), stride) for stride, size in cuts]


def _axes(*mappings: Mapping) -> set[Axis]:
    return {
        axis for each in mappings for axis in axes_of(each.simplified().expression) if axis.size > 1
    }


def _check_new(copies: Mapping, stream: Shape) -> None:
    if used := _axes(copies) & _axes(stream["slice"], stream["time"]):
        raise MappingError(
            f"switch broadcasts along `{copies.simplified()}`, but the stream already has "
            f"{', '.join(sorted(map(str, used)))}; use a new axis, a number, or `1 # {copies.size}`"
        )


def _sizes(config: _Config, stream: Shape) -> dict[str, int]:
    sizes = {field.name: getattr(config, field.name) for field in fields(config)}
    sizes["time1"] = sizes.get("slice1", 1)
    for level, names in zip(("slice", "time"), config.before, strict=True):
        outermost, *inner = names.split()
        inside = math.prod(sizes[name] for name in inner)
        if stream[level].size % inside:
            raise HardwareRuleError(
                f"switch with {config} cuts {level} into parts of {inside}, but "
                f"`{stream[level]}` has size {stream[level].size}"
            )
        sizes[outermost] = stream[level].size // inside
    return sizes


def _regular(flow: Flow, config: _Config, slices: Mapping | None, time: Mapping | None) -> Flow:
    stream, sizes = flow.shape, _sizes(config, flow.shape)
    parts: dict[str, tuple[Mapping, int]] = {}
    for level, names in zip(("slice", "time"), map(str.split, config.before), strict=True):
        cut = _parts(stream[level], [sizes[name] for name in names])
        parts |= {n: (m, s * stream.stride(level)) for n, (m, s) in zip(names, cut, strict=True)}
    in_slice, in_time = map(str.split, config.after)
    widths = [sizes[name.lower()] for name in in_slice]
    for at, name in enumerate(in_slice):
        if name.isupper():
            parts[name] = _parts(slices, widths)[at][0] if slices else read(str(widths[at])), 0
            _check_new(parts[name][0], stream)
    expected = (concatenate(*(parts[name][0] for name in names)) for names in (in_slice, in_time))
    shape = flow.shaped(
        slice=agreed("switch", "slice", slices, next(expected).simplified()),
        time=agreed("switch", "time", time, next(expected).simplified()),
    )
    cuts, period = [(1, 1)], shape["packet"].size
    for name in reversed(in_slice + in_time):
        cuts.insert(0, (period, parts[name][1]))
        period *= sizes[name.lower()]
    ring = stream["slice"].size // sizes[config.before[0].split()[0]]
    return flow.moved(shape, [(period, stream.stride("cluster")), *cuts]).but(width=ring)


def _routes(old: Mapping, new: Mapping, moved: Mapping) -> np.ndarray:
    """For each new slice and each moved step of time, the slice that sends, or -1."""
    context = f"switch from slice `{old}` to slice `{new}` and innermost time `{moved}`"
    senders = np.full(new.size * moved.size, -1)
    cells = listed(plan_move(old.digits, concatenate(new, moved).digits, context).nests)
    senders[cells[:, 0]] = cells[:, 1]
    return senders.reshape(new.size, moved.size)


def _custom(flow: Flow, ring_size: int, slices: Mapping | None, time: Mapping | None) -> Flow:
    def refuse(problem: str) -> NoReturn:
        raise MappingError(f"switch with CustomBroadcast {problem}")

    stream, old, before = flow.shape, flow.shape["slice"], flow.shape["time"]
    slices, time = slices or old, time or before
    steps, excess = divmod(time.size, before.size)
    if excess or not time.apply("/", steps).equivalent(before):
        refuse(f"takes a time of `{before}` and then the terms that leave Slice, not `{time}`")
    moved = time.apply("%", steps).simplified()
    if moved.size > old.size or _axes(moved) - _axes(old):
        refuse(f"moves terms of slice `{old}` into time, but `{moved}` is not among them")
    for term in terms_of(slices.expression):
        if (axes := set(axes_of(term))) and not axes & _axes(old):
            _check_new(Mapping(term, slices.scope), stream)
            if any(digit.pads and digit.live > 1 for digit in normalize(term)):
                refuse(f"cannot pad `{term}`, along which it broadcasts")
    shape, senders = flow.shaped(slice=slices, time=time), _routes(old, slices, moved)
    if ((senders >= 0) & (senders < np.maximum.accumulate(senders, axis=1))).any():
        refuse(f"keeps the terms that move into time in their order in `{old}`, unlike `{moved}`")
    distances = senders ^ np.arange(slices.size)[:, None]
    if ring_size != (needed := 1 << int(distances[senders >= 0].max()).bit_length()):
        raise HardwareRuleError(
            f"switch from slice `{old}` to `{slices}` takes ring_size={needed}, not {ring_size}",
            expected=needed,
        )
    return flow.restated(shape, "switch").but(width=ring_size)


@stage
def switch(flow: Flow, config: _Config, slice: Spelling | None, time: Spelling | None) -> Flow:
    if not isinstance(config, _Config):
        raise ArgumentError(f"switch takes an ae.SwitchConfig, not {config!r}")
    if any(size < 1 for size in astuple(config)):
        raise HardwareRuleError(f"switch takes sizes of at least 1, not {config}")
    (slices, steps), old = read_beside(flow.shape, slice, time), flow.shape["slice"]
    if slices and slices.size != old.size:
        raise MappingError(
            f"switch keeps the number of slices, but `{old}` has {old.size} and `{slices}` has "
            f"{slices.size}"
        )
    if isinstance(config, SwitchConfig.CustomBroadcast):
        return _custom(flow, config.ring_size, slices, steps)
    return _regular(flow, config, slices, steps)
