"""The description of a stream. It holds no data, so a repeated pass finds each stage in a cache."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from accel_emu.ir import formulas
from accel_emu.ir.formulas import FIRST, Constant, Formula, Source
from accel_emu.ir.numerics import CASTS, Function
from accel_emu.layout.composition import compose, look_through
from accel_emu.layout.dtypes import DType
from accel_emu.layout.mapping import Mapping
from accel_emu.layout.nest import Nest, divide
from accel_emu.layout.plan import Plan
from accel_emu.machine.machine import Engine, Geometry
from accel_emu.machine.shape import Shape, plan_between, shape_of
from accel_emu.machine.storage import Ref

if TYPE_CHECKING:
    from accel_emu.tensor_unit.vector.chain import Chain


class Inputs(NamedTuple):
    """All of a pass that its flow leaves out."""

    engine: Engine
    corner: tuple[int, ...]
    tensors: tuple[Ref, ...]
    scalars: tuple[int, ...]

    @property
    def first_chip(self) -> int:
        return self.tensors[0].storage.first_chip


class Derived(Protocol):
    """A source that is no tensor of the user's."""

    def compute(self, inputs: Inputs) -> Ref: ...


# The number of an input tensor, or None for the order of a fold.
Column: TypeAlias = int | Derived | None


class Part(NamedTuple):
    """A digit of a position: its stride, its size, and the fold that it belongs to, if any."""

    period: int
    size: int
    level: int | None = None  # 0 is the innermost


def _spread(nests: Iterable[Nest], column: int, cuts: Iterable[tuple[int, int, int]]) -> list[Nest]:
    """Divides a column by each period in turn, and adds quotient times stride to another."""
    work = list(nests)
    for period, target, stride in cuts:
        work = divide(work, column, period, {target: stride})
    return work


@dataclass(frozen=True, eq=False)
class Flow:
    """`value` at each live position of `shape`. The plan pairs that with its columns' positions."""

    geometry: Geometry
    engine: str
    stage: str
    shape: Shape
    dtype: DType
    plan: Plan
    columns: tuple[Column, ...]
    value: Formula = FIRST
    is_masked: bool = False  # whether its `#{0}` padding does hold zeros
    is_offset: bool = False  # whether it is i5 or i9, whose values are held as i32
    valid_count: int | None = None
    chain: "Chain | None" = None
    earlier: "Flow | None" = None  # the stream before this stage
    width: int = 1  # of this stage: the slices in its ring, or the columns that it transposes

    def but(self, **changes: Any) -> "Flow":
        return replace(self, **changes)

    def reading(self, column: Column, shape: Shape, dtype: DType) -> "Flow":
        """A flow of the same pass that is just one source."""
        source = shape, dtype, shape.identity, (column,)
        return Flow(self.geometry, self.engine, self.stage, *source, earlier=self.earlier)

    def shaped(self, **levels: Mapping) -> Shape:
        return shape_of(self.shape.memory, self.shape.levels | levels)

    def through(self, plan: Plan, shape: Shape) -> "Flow":
        return self.but(shape=shape, plan=compose(plan, self.plan))

    def restated(self, shape: Shape, stage: str) -> "Flow":
        """The same cells in another order, or under other names."""
        if shape.digits == self.shape.digits:
            return self.but(shape=shape)
        return self.through(plan_between(self.shape, shape, stage), shape)

    def moved(self, shape: Shape, cuts: Sequence[tuple[int, int]], start: int = 0) -> "Flow":
        """Each period of a new position, in falling order, stands for a stride in the old one."""
        nests = [nest.append(constant=start) for nest in shape.identity.nests]
        nests = _spread(nests, 1, ((period, 2, stride) for period, stride in cuts))
        return self.through(Plan(tuple(nest.select(0, 2) for nest in nests)), shape)

    def repacked(self, packet: Mapping) -> "Flow":
        """The start of each packet, or all of it with more padding."""
        cuts = (packet.size, self.shape["packet"].size), (1, 1)
        return self.moved(self.shaped(packet=packet), cuts)

    def joined(self, plan: Plan, columns: tuple[Column, ...]) -> tuple["Flow", list[Source]]:
        """Takes on the columns of another plan from the same positions."""
        nests = look_through(self.plan.nests, 0, plan)
        added = [Source(len(self.columns) + index) for index in range(len(columns))]
        return self.but(plan=Plan(tuple(nests)), columns=self.columns + columns), added

    def beside(self, other: "Flow") -> tuple["Flow", Formula]:
        """Takes on another flow of the same shape, and gives that one's value."""
        flow, added = self.joined(other.plan, other.columns)
        return flow, formulas.substitute(other.value, dict(zip(other.sources, added, strict=True)))

    @property
    def sources(self) -> list[Source]:
        return [Source(index) for index in range(len(self.columns))]

    def folded(self, shape: Shape, parts: Sequence[Part]) -> tuple["Flow", list[Source]]:
        """Cells that differ only in folded parts meet. Gives each fold's order, innermost first.

        `parts` run outermost first. Those that are kept make up the new shape's positions.
        """
        width = 1 + len(self.columns)
        levels = sorted({part.level for part in parts if part.level is not None})
        targets = {level: width + index for index, level in enumerate([*levels, None])}
        strides, cuts = dict.fromkeys(targets, 1), []
        for period, size, level in reversed(parts):
            cuts.append((period, targets[level], strides[level]))
            strides[level] *= size
        nests: Iterable[Nest] = self.plan.nests
        for _ in targets:
            nests = [nest.append() for nest in nests]
        nests = _spread(nests, 0, reversed(cuts))
        plan = Plan(tuple(nest.select(-1, *range(1, targets[None])).merged() for nest in nests))
        flow = self.but(shape=shape, plan=plan, columns=self.columns + (None,) * len(levels))
        return flow, flow.sources[len(self.columns) :]

    def applied(self, function: Function, *operands: Formula) -> "Flow":
        return self.but(value=formulas.apply(function, self.value, *operands))

    def converted(self, *dtypes: DType) -> "Flow":
        flow = self
        for dtype in dtypes:
            if dtype != flow.dtype:
                flow = flow.applied(CASTS[flow.dtype, dtype]).but(dtype=dtype)
        return flow

    def fixed_columns(self, column: Column) -> dict[Source, Source | Constant]:
        """The sources of one kind that have a single position, with that position."""
        found: dict[Source, Source | Constant] = {}
        for source, each in zip(self.sources, self.columns, strict=True):
            at = 1 + source.index
            seen = {end for nest in self.plan.nests for end in (nest.offsets[at], nest.last(at))}
            if each is column and len(seen) == 1:
                found[source] = Constant(*seen)
        return found
