"""The values in a stream. They are described, and computed only where the pass ends."""

from functools import lru_cache
from typing import NamedTuple

from accel_emu.errors import HardwareRuleError, MappingError, user_site
from accel_emu.ir.numerics import CASTS, Function
from accel_emu.ir.program import Step
from accel_emu.layout.dtypes import BITS, NAMES, DType
from accel_emu.layout.mapping import Mapping
from accel_emu.layout.plan import Plan
from accel_emu.machine import execute
from accel_emu.machine.capacity import Lease
from accel_emu.machine.execute import COPY, Work
from accel_emu.machine.machine import Geometry, Machine
from accel_emu.machine.rules import choices
from accel_emu.machine.shape import SPATIAL, Shape, plan_between
from accel_emu.machine.storage import Ref


class Flow(NamedTuple):
    """`work` applied to the sources, which all have the stream's shape."""

    sources: tuple[Ref, ...]
    dtype: DType
    leases: tuple[Lease | None, ...]  # the on-chip tensors that the pass reads
    work: Work = COPY

    @property
    def shape(self) -> Shape:
        return self.sources[0].shape

    @property
    def machine(self) -> Machine:
        return self.sources[0].storage.machine

    def restated(self, shape: Shape, stage: str) -> "Flow":
        """The same cells in another order, or under other names."""
        if shape.digits == self.shape.digits:
            return self.relabelled(shape)
        return self._replace(sources=tuple(borrow(each, shape, stage) for each in self.sources))

    def relabelled(self, shape: Shape) -> "Flow":
        """Every cell stays at its position."""
        return self._replace(sources=tuple(Ref(each.storage, shape) for each in self.sources))

    def converted(self, dtype: DType) -> "Flow":
        if dtype == self.dtype:
            return self
        steps = (*self.work.steps, Step(CASTS[self.dtype, dtype]))
        return self._replace(dtype=dtype, work=self.work._replace(steps=steps))

    def combined(self, function: Function, operand: Ref | int, stage: str) -> "Flow":
        """Applies a function of the stream and a register tensor, or a constant's bits."""
        steps, scalars = self.work
        if isinstance(operand, int):
            step = Step(function, scalar=len(scalars))
            return self._replace(work=Work((*steps, step), (*scalars, operand)))
        return Flow(
            (*self.sources, borrow(operand, self.shape, stage)),
            self.dtype,
            (*self.leases, operand.storage.lease),
            Work((*steps, Step(function, source=len(self.sources))), scalars),
        )

    def widened(self, plan: Plan) -> Plan:
        """A plan from the stream's positions, with a column for each source."""
        return _repeat_source(plan, len(self.sources)) if len(self.sources) > 1 else plan

    def computed(self, plan: Plan, shape: Shape) -> Ref:
        storage = execute.produce(
            self.sources,
            self.widened(plan),
            shape,
            self.dtype,
            user_site(),
            self.work,
            may_borrow=True,
        )
        return Ref(storage, shape)


@lru_cache(maxsize=1024)
def _repeat_source(plan: Plan, count: int) -> Plan:
    return Plan(tuple(nest.select(0, *[1] * count) for nest in plan.nests))


def borrow(source: Ref, shape: Shape, stage: str) -> Ref:
    """The source's present values in another shape, with no copy if strides can express it."""
    plan, storage = plan_between(source.shape, shape, stage), source.storage
    result = execute.produce([source], plan, shape, storage.dtype, storage.site, may_borrow=True)
    return Ref(result, shape)


def flit_cells(geometry: Geometry, dtype: DType) -> int:
    return geometry.spec.flit_bytes * 8 // BITS[dtype]


def check_width(stage: str, packet: Mapping, dtype: DType, allowed: list[int]) -> None:
    nbytes = packet.size * BITS[dtype] / 8
    if nbytes not in allowed:
        cells = choices([n * 8 // BITS[dtype] for n in allowed])
        raise HardwareRuleError(
            f"{stage} takes packets of {choices(allowed)} bytes, but `{packet}` of "
            f"{NAMES[dtype]} has {nbytes:g}; use {cells} cells"
        )


def agreed(stage: str, level: str, stated: Mapping | None, expected: Mapping) -> Mapping:
    """The mapping that a stage gives, as the user spelled it if they did."""
    if stated is not None and stated.equivalent(expected):
        return stated
    tidy = expected.with_digits(expected.digits)
    if stated is not None:
        raise MappingError(f'{stage} gives {level}="{tidy}", not "{stated}"', expected=tidy)
    return expected


@lru_cache(maxsize=1024)
def check_same_slices(stream: Shape, other: Shape, stage: str, role: str) -> None:
    for level in SPATIAL:
        if not stream[level].equivalent(other[level].with_plain_padding()):
            raise MappingError(
                f"{stage} works within each slice, but the stream has {level} `{stream[level]}` "
                f"and {role} has `{other[level]}`; give both one mapping"
            )
