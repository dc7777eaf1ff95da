"""The Fetch engine reads every live cell of a DM view, in any order and any number of times."""

from functools import lru_cache

from accel_emu.backend.base import Backend
from accel_emu.errors import HardwareRuleError
from accel_emu.ir import formulas
from accel_emu.layout import dtypes
from accel_emu.layout.digits import padding_kinds
from accel_emu.layout.dtypes import BITS, NAMES, DType
from accel_emu.layout.expression import Padding, axes_of
from accel_emu.layout.mapping import Spelling, concatenate
from accel_emu.layout.placement import Placement, address
from accel_emu.machine import execute, rules
from accel_emu.machine.machine import Geometry
from accel_emu.machine.shape import Memory, Shape, derive, plan_between, shape_of
from accel_emu.machine.storage import Ref
from accel_emu.tensor_unit import groups
from accel_emu.tensor_unit.flow import Flow
from accel_emu.tensor_unit.rules import named_axis, stage
from accel_emu.tensor_unit.sequencer import check_loops


@lru_cache(maxsize=4096)
def _alias(
    backend: Backend, shape: Shape, dtype: DType, where: Placement, start: int, held: range | None
) -> tuple[execute.Recipe, int]:
    reads, offset = address(shape.identity, 1, where, start)
    bits = (BITS[dtype],)
    return execute.recipe(
        backend, reads, shape, dtype, bits, formulas.FIRST, 0, True, None, held
    ), offset


def hold(source: Ref) -> Ref:
    """A view's present values, which nothing copies unless its tensor is written meanwhile."""
    storage, shape, start, _, _ = source
    alias = _alias if type(start) is int else _alias.__wrapped__  # for a symbol
    recipe, offset = alias(
        storage.machine.backend, shape, storage.dtype, storage.placement, start, source.held
    )
    held = recipe.make(storage, [(storage.buffer, storage.origin + offset)], (), storage.site)
    held.lease, held.exported = storage.lease, storage.exported
    held.tenant, held.tenant_start = storage.tenant, start
    if storage.machine.ranks:
        held.first_chip = source.first_chip
    if storage.holes:
        held.holes = source.holes(shape.identity)
    return tuple.__new__(Ref, (held, shape, 0, False, None))


@lru_cache(maxsize=4096)
def begin(geometry: Geometry, engine: str, shape: Shape, dtype: DType) -> Flow:
    if dtype not in dtypes.TENSOR_UNIT_TYPES:
        known = ", ".join(name for each, name in NAMES.items() if each in dtypes.TENSOR_UNIT_TYPES)
        raise HardwareRuleError(f"the Tensor Unit takes {known}; {NAMES[dtype]} can only be moved")
    rules.check_levels(geometry, shape)
    return Flow(geometry, engine, "begin", shape, dtype, shape.identity, (0,))


@lru_cache(maxsize=1024)
def interleave(first: Flow, second: Flow, spelling: Spelling | None) -> Flow:
    name, one, other = "begin_interleaved", first.shape, second.shape
    is_alike = all(one[level].equivalent(other[level]) for level in one.levels)
    if first.dtype != second.dtype or not is_alike:
        raise HardwareRuleError(
            f"{name} takes two views of one type and mapping, not {NAMES[first.dtype]} with {one} "
            f"and {NAMES[second.dtype]} with {other}"
        )
    axis = named_axis(one, spelling, name)
    if axis.size != 2 or axis.expression in one.axes:
        raise HardwareRuleError(
            f"{name} alternates along an axis of size 2 that the views lack, which {axis} is not"
        )
    shape = shape_of(Memory.STREAM, one.levels | {"time": axis, "packet": one["element"]})
    flow, later = first.restated(shape, name).beside(second.but(columns=(1,)).restated(shape, name))
    flow, parity = groups.with_parity(flow, axis)
    return flow.but(value=formulas.choose(parity, later, flow.value))


@stage
def fetch(flow: Flow, time: Spelling | None, packet: Spelling | None) -> Flow:
    source = flow.shape
    shape = derive(source, Memory.STREAM, None, None, None, time, packet)
    walk = concatenate(shape["time"], shape["packet"])
    if Padding.BOTTOM in padding_kinds(walk.digits):
        raise HardwareRuleError(
            f"fetch would read the `#{{!}}` padding of `{walk}`, which must not be touched; use `#`"
        )
    turns, in_packet = source.levels.get("time"), set(axes_of(shape["packet"].expression))
    if turns and turns.expression in in_packet:
        raise HardwareRuleError(
            f"fetch alternates whole packets between the two views; move {turns} into time"
        )
    plan = plan_between(source, shape, "fetch")
    check_loops(flow.geometry, plan, 0, shape, "fetch")
    return flow.through(plan, shape)
