"""The rules that several engines share, and the order of the stages."""

import itertools
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, TypeVar

from accel_emu.errors import HardwareRuleError, MappingError, WrongEngineError
from accel_emu.layout.digits import Digit, Digits, merge, normalize
from accel_emu.layout.dtypes import BITS, NAMES, DType
from accel_emu.layout.expression import Axis, terms_of
from accel_emu.layout.mapping import Mapping, Spelling
from accel_emu.layout.nest import Uneven
from accel_emu.layout.plan import follow
from accel_emu.layout.regions import listed
from accel_emu.machine.machine import Geometry
from accel_emu.machine.rules import choices
from accel_emu.machine.shape import SPATIAL, Shape, read_beside, shape_of
from accel_emu.tensor_unit.flow import Flow

Result = TypeVar("Result")
Marked = tuple[tuple[Digit, bool], ...]  # Time's digits, and whether each is left out

_ADAPTER = ("fetch_mask", "fetch_table_lookup", "fetch_cast", "fetch_zero_point_sub", "switch")
_OUTPUT, _COMMIT = ("cast", "transpose", "commit_trim"), ("commit", "commit_view")
_NEXT_STAGES = {
    "begin": ("fetch",),
    **{name: (*_ADAPTER[at:], "collect") for at, name in enumerate(("fetch", *_ADAPTER))},
    "collect": ("to_trf", "to_vrf", "contract_outer", "vector_init", *_OUTPUT),
    "contract_outer": ("contract_packet",),
    "contract_packet": ("contract_time",),
    "contract_time": ("contract_lane",),
    "contract_lane": ("vector_init", *_OUTPUT),
    "vector_final": ("to_vrf", *_OUTPUT),
    "cast": _OUTPUT[1:],
    "transpose": _OUTPUT[2:],
    "commit_trim": ("commit_cast", "commit_cast_relu", "commit_valid_count_pack", *_COMMIT),
    **dict.fromkeys(("commit_cast", "commit_cast_relu", "commit_valid_count_pack"), _COMMIT),
}
_ONLY_ON = {
    **dict.fromkeys(("fetch_table_lookup", "contract_outer"), "main"),
    **dict.fromkeys(("commit_cast", "commit_cast_relu"), "main"),
    "commit_valid_count_pack": "sub",
}


def check_turn(flow: Flow, name: str) -> None:
    """The Vector engine keeps the order of its own stages."""
    if flow.chain:
        if not name.startswith("vector_") or name == "vector_init":
            raise HardwareRuleError(
                f"{name} cannot follow {flow.stage}; leave the Vector engine with vector_final"
            )
    elif name not in _NEXT_STAGES[flow.stage]:
        raise HardwareRuleError(
            f"{name} cannot follow {flow.stage}; "
            f"the next stage is {' or '.join(_NEXT_STAGES[flow.stage])}"
        )
    if _ONLY_ON.get(name, flow.engine) != flow.engine:
        raise WrongEngineError(f"{name} runs on ctx.{_ONLY_ON[name]}, not on ctx.{flow.engine}")
    if flow.is_offset and name not in ("switch", "collect", "contract_outer"):
        raise HardwareRuleError(
            f"{name} cannot take the result of fetch_zero_point_sub, which only contract_outer "
            "can; use fetch_cast, and subtract in the Vector engine"
        )


def stage(function: Callable[..., Result]) -> Callable[..., Result]:
    """Marks the stage of this name, whose first argument is the flow before it."""

    @lru_cache(maxsize=4096)
    @wraps(function)
    def checked(flow: Flow, *arguments: Any) -> Result:
        check_turn(flow, function.__name__)
        return function(flow.but(stage=function.__name__, earlier=flow, width=1), *arguments)

    return checked


def flit_cells(geometry: Geometry, dtype: DType) -> int:
    return geometry.spec.flit_bytes * 8 // BITS[dtype]


def check_width(name: str, packet: Mapping, dtype: DType, allowed: list[int]) -> None:
    nbytes = packet.size * BITS[dtype] / 8
    if nbytes not in allowed:
        cells = choices([n * 8 // BITS[dtype] for n in allowed])
        raise HardwareRuleError(
            f"{name} takes packets of {choices(allowed)} bytes, but `{packet}` of "
            f"{NAMES[dtype]} has {nbytes:g}; use {cells} cells"
        )


def agreed(name: str, level: str, stated: Mapping | None, expected: Mapping) -> Mapping:
    """The mapping that a stage gives, as the user spelled it if they did."""
    if stated is None:
        return expected
    if not stated.equivalent(expected):
        right = expected.simplified()
        raise MappingError(f'{name} gives {level}="{right}", not "{stated}"', expected=right)
    return stated


def settled(flow: Flow, level: str, stated: Spelling | None, expected: Mapping) -> Mapping:
    """As `agreed`, for an argument of the flow's latest stage."""
    return agreed(flow.stage, level, read_beside(flow.shape, stated)[0], expected)


def named_axis(shape: Shape, spelling: Spelling | None, name: str) -> Mapping:
    (mapping,) = read_beside(shape, spelling)
    if not mapping or not isinstance(mapping.expression, Axis):
        raise MappingError(f"{name} needs the name of one axis as `axis=`, not `{mapping}`")
    return mapping


@lru_cache(maxsize=1024)
def check_same_slices(stream: Shape, other: Shape, name: str, role: str) -> None:
    for level in SPATIAL:
        if not stream[level].equivalent(other[level].with_plain_padding()):
            raise MappingError(
                f"{name} works within each slice, but the stream has {level} `{stream[level]}` "
                f"and {role} has `{other[level]}`; give both one mapping"
            )


def seen_from(stream: Shape, register: Shape, name: str) -> Shape:
    """A VRF tensor under the stream's mappings of the slices, each of which reads its own part.

    It may be live in more slices, but no axis of the stream may lie elsewhere in it.
    """
    names = {axis.name for axis in stream.axes}

    def shared(mapping: Mapping, position: int) -> dict[str, int] | None:
        cell = mapping.map(position)
        return (
            {n: v for n, v in cell.items() if n in names and v} if isinstance(cell, dict) else None
        )

    def covers(mine: Mapping, theirs: Mapping) -> bool:
        try:
            places = listed(follow(mine.digits, theirs.digits)).tolist()
        except Uneven:
            return False
        is_alike = (shared(theirs, own) == shared(theirs, named) for own, named in places)
        return mine.size == theirs.size and all(is_alike)

    if not all(covers(stream[level], register[level]) for level in SPATIAL):
        check_same_slices(stream, register, name, "the VRF tensor")
    return shape_of(register.memory, stream.levels | {"element": register["element"]})


def term_digits(time: Mapping) -> Digits:
    """Its digits, with those of different terms kept apart."""
    return tuple(digit for term in terms_of(time.expression) for digit in normalize(term))


def unpadded(digits: Digits) -> Digits:
    return merge((digits[0]._replace(pads=()), *digits[1:])) if digits else ()


def _cut_like(digit: Digit, others: Digits) -> Digits:
    """A digit, cut wherever one of the others starts or ends inside it."""
    for other in others:
        for edge in (other.step, other.extent) if other.base == digit.base else ():
            inside = digit.step < edge < digit.extent and edge % digit.step == 0
            if inside and digit.size % (n := edge // digit.step) == 0:
                return _cut_like(digit.stride(n), others) + _cut_like(digit.truncate(n), others)
    return (digit,)


def left_out(digits: Digits, stated: Mapping) -> Marked | None:
    """Which digits a mapping lacks, if it has the others in their order and with their padding."""
    kept = term_digits(stated)
    pieces = [piece for digit in digits for piece in _cut_like(digit, kept)]

    def options(piece: Digit) -> tuple[bool, ...]:
        if not isinstance(piece.base, Axis):
            return (True, False)
        return (not any(d.base == piece.base and d.step <= piece.step < d.extent for d in kept),)

    for choice in itertools.islice(itertools.product(*map(options, pieces)), 4096):
        marked = tuple(zip(pieces, choice, strict=True))
        if merge(piece for piece, is_out in marked if not is_out) == stated.digits:
            return marked
    return None


def kept_inside(marked: Marked) -> Digits:
    """The kept digits inside one that is reduced, each step of which needs its own accumulator."""
    inside = itertools.dropwhile(lambda each: not each[1], marked)
    return tuple(digit for digit, is_out in inside if not is_out)
