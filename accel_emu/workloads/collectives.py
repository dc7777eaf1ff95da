"""Collectives between the chips, or between each chip's clusters, from shuffles and passes.

A tensor in DM moves whole. One in HBM goes through DM a block at a time.
"""

from collections.abc import Callable, Iterator
from typing import Any, Literal

import accel_emu as ae
from accel_emu.workloads.passes import Term, block, committed, pair

Level = Literal["chip", "cluster"]
Op = Literal["add", "max", "min"]

_BLOCK_BYTES = 1 << 22  # over all chips; so much stays in a CPU's cache from step to step
_IN_HBM = ae.HbmTensor | ae.HbmTensorView | ae.HbmTensorViewMut
_IN_DM = ae.DmTensor | ae.DmTensorView | ae.DmTensorViewMut
_I32, _F32 = ae.ClipBinaryOpI32, ae.ClipBinaryOpF32
_OPS = {"add": (_I32.ADD_FXP, _F32.ADD), "max": (_I32.MAX, _F32.MAX), "min": (_I32.MIN, _F32.MIN)}


class _Group:
    """The chips or the clusters, and what they do with tensors in DM."""

    def __init__(self, name: str, ctx: ae.Context, x: Any, level: Level, op: Op = "add") -> None:
        if not isinstance(ctx, ae.Context) or not isinstance(x, _IN_HBM | _IN_DM):
            raise ae.ArgumentError(f"{name} takes a context and a tensor in HBM or DM, not {x!r}")
        if level not in ("chip", "cluster") or op not in _OPS:
            raise ae.ArgumentError(
                f'{name} takes across="chip" or "cluster", and op="add", "max" or "min"'
            )
        if level == "cluster" and isinstance(x, _IN_HBM):
            raise ae.ArgumentError(f"{name} across clusters takes a tensor in DM; load it first")
        self.name, self.ctx, self.level, self.op = name, ctx, level, op
        self.mapping: ae.Mapping = getattr(x, level)
        self.count, self.members = self.mapping.size, range(self.mapping.size)
        if not all(isinstance(self.mapping.map(member), dict) for member in self.members):
            raise ae.MappingError(f"{name} needs every {level} live, unlike in `{self.mapping}`")

    def parts(self, element: ae.Mapping) -> tuple[ae.Mapping, ae.Mapping]:
        """The element as one part for each member, and the cells of a part."""
        if element.size % self.count:
            raise ae.MappingError(
                f"{self.name} cuts element `{element}` into {self.count} equal parts, but it has "
                f"{element.size} cells; pad it"
            )
        cells = element.size // self.count
        outer, inner = element.apply("/", cells), element.apply("%", cells)
        return outer.simplified(), inner.simplified()

    def shuffle(self, x: Any, source: Callable[[int], int]) -> ae.DmTensor:
        pattern = [source(member) % self.count for member in self.members]
        method = x.dm_chip_shuffle if self.level == "chip" else x.dm_cluster_shuffle
        shuffled: ae.DmTensor = method(self.ctx.tdma, pattern)
        return shuffled

    def pick(self, x: Any, part: Callable[[int], int]) -> ae.DmTensor:
        """Each member keeps its own choice of part."""
        sub, (axis, element) = self.ctx.sub, self.parts(x.element)
        copy = (
            sub.parallel_copy_chip_slice
            if self.level == "chip"
            else sub.parallel_copy_cluster_slice
        )
        return copy(x, [part(i) % self.count for i in self.members], axis=axis, element=element)

    def combine(self, first: Any, second: Any) -> ae.DmTensor:
        both = pair(self.ctx.main, first, second)
        merged = both.vector_clip_zip(_OPS[self.op][both.dtype == ae.f32])
        return committed(merged, first.dtype, first.element)

    def reduce(self, x: Any) -> Any:
        """Every member combines the same values in the same order, so all get the same bits."""
        if self.count & self.count - 1:
            total = self.shuffle(x, lambda _: 0)
            for member in self.members[1:]:
                total = self.combine(total, self.shuffle(x, _always(member)))
            return total
        for bit in range(self.count.bit_length() - 1):
            x = self.combine(x, self.shuffle(x, (1 << bit).__xor__))
        return x

    def scatter(self, x: Any) -> ae.DmTensor:
        """A ring. Each part's total grows as it travels, and ends at the member of its number."""
        total = self.pick(x, _behind(1))
        for step in self.members[1:]:
            total = self.combine(self.shuffle(total, _behind(1)), self.pick(x, _behind(step + 1)))
        return total

    def gather(self, x: Any) -> Iterator[ae.DmTensor]:
        """Each member's tensor in turn, at every member."""
        return (self.shuffle(x, _always(member)) for member in self.members)

    def exchange(self, x: Any) -> Iterator[ae.DmTensor]:
        """At each member, its own part of each member's tensor in turn."""
        arrived = ae.DmTensor.new(self.ctx, x.dtype, **_levels(x))
        axis = self.parts(x.element)[0]
        for step in self.members:
            received = self.shuffle(self.pick(x, _behind(-step)), _behind(step))
            received.to_dm_view(self.ctx.tdma, arrived.view_mut().tile(step, index=axis))
        return (self.pick(arrived, _behind(member)) for member in self.members)

    def fill(self, view: Any, index: Any, parts: Iterator[ae.DmTensor]) -> None:
        for member, part in enumerate(parts):
            store = part.to_hbm_view if isinstance(view, _IN_HBM) else part.to_dm_view
            store(self.ctx.tdma, view.tile(member, index=index))

    def through_dm(
        self, x: Any, parts_in: int, parts_out: int, work: Callable[[Any], Any]
    ) -> ae.HbmTensor:
        """Does `work` on the same cells of each of x's parts. It gives one part, or yields each."""
        cells, slices = Term("_cell", x.element.size // parts_in), max(self.ctx.spec.slice_counts)
        m = ae.axes(_member=self.count, _part=self.count, _cell=cells.size)
        before, after = ("_part, " * (count > 1) for count in (parts_in, parts_out))
        flat = x.view().reshape(chip=m("_member"), element=m(f"{before}{cells}"))
        out = ae.HbmTensor.new(self.ctx, x.dtype, chip=flat.chip, element=m(f"{after}{cells}"))
        most = _BLOCK_BYTES // (self.count * max(parts_in, parts_out) * x.dtype.itemsize)
        for start, some in cells.blocks(1 << max(most, slices * 16).bit_length() - 1):
            outer, inner = some.split(16 * -(-some.size // (16 * slices)))
            where = {"cluster": "1", "slice": f"{outer} # {slices}", "element": f"{before}{inner}"}
            result = work(block(flat, cells, start, some).to_dm(self.ctx.tdma, **where))
            target = block(out.view_mut(), cells, start, some)
            if isinstance(result, _IN_DM):
                result.to_hbm_view(self.ctx.tdma, target)
            else:
                self.fill(target, "_part" if after else "1", result)
        return out


def _always(member: int) -> Callable[[int], int]:
    return lambda _: member


def _behind(steps: int) -> Callable[[int], int]:
    return lambda member: member - steps


def _levels(x: Any) -> dict[str, Any]:
    return {level: getattr(x, level) for level in ("chip", "cluster", "slice", "element")}


def _joined(outer: ae.Mapping, inner: ae.Mapping) -> ae.Mapping:
    return ae.axes(**dict((*outer.scope, *inner.scope)))(f"{outer}, {inner}")


def all_reduce(ctx: ae.Context, x: Any, op: Op = "add", across: Level = "chip") -> Any:
    """Every chip or cluster gets the reduction of all their tensors, under the same mappings."""
    group = _Group("all_reduce", ctx, x, across, op)
    if isinstance(x, _IN_DM):
        return group.reduce(x) if group.count > 1 else x.to_dm(ctx.tdma)
    if group.count == 1 or x.element.size % group.count:
        out = group.through_dm(x, 1, 1, group.reduce)
    else:
        out = group.through_dm(
            x, group.count, group.count, lambda y: group.gather(group.scatter(y))
        )
    return out.reshape(chip=x.chip, element=x.element)


def reduce_scatter(ctx: ae.Context, x: Any, op: Op = "add", across: Level = "chip") -> Any:
    """Member `i` gets the reduction of part `i`. The element's outermost part maps the members."""
    group = _Group("reduce_scatter", ctx, x, across, op)
    if group.count == 1:
        return all_reduce(ctx, x, op, across)
    axis, element = group.parts(x.element)
    out = (
        group.scatter(x)
        if isinstance(x, _IN_DM)
        else group.through_dm(x, group.count, 1, group.scatter)
    )
    return out.reshape(**{across: axis}, element=element)


def all_gather(ctx: ae.Context, x: Any, across: Level = "chip") -> Any:
    """Every member gets all their tensors. The members' mapping goes outermost in the element."""
    group = _Group("all_gather", ctx, x, across)
    levels = {across: group.count, "element": _joined(group.mapping, x.element)}
    if isinstance(x, _IN_HBM):
        return group.through_dm(x, 1, group.count, group.gather).reshape(**levels)
    m = ae.axes(_member=group.count, _part=group.count)
    named = x.view().reshape(**{across: m("_member")})
    out = ae.DmTensor.new(
        ctx, x.dtype, **_levels(named) | {"element": _joined(m("_part"), x.element)}
    )
    group.fill(out.view_mut(), "_part", group.gather(named))
    return out.reshape(**levels)


def all_to_all(ctx: ae.Context, x: Any, across: Level = "chip") -> Any:
    """Part `j` of member `i` becomes part `i` of member `j`, so their mappings change places."""
    group = _Group("all_to_all", ctx, x, across)
    if group.count == 1:
        return all_reduce(ctx, x, across=across)
    axis, element = group.parts(x.element)
    if isinstance(x, _IN_HBM):
        out: Any = group.through_dm(x, group.count, group.count, group.exchange)
    else:
        out = ae.DmTensor.new(ctx, x.dtype, **_levels(x))
        group.fill(out.view_mut(), axis, group.exchange(x))
    return out.reshape(**{across: axis}, element=_joined(group.mapping, element))
