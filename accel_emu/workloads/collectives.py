"""Collectives between the chips, or between each chip's clusters, from shuffles and passes.

In DM the members pass tensors around. In HBM each chip reads straight from the others.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any, Literal, cast

import accel_emu as ae
from accel_emu.workloads.passes import INTEGERS, Term, block, committed, pair

Level = Literal["chip", "cluster"]
Op = Literal["add", "max", "min"]

_IN_HBM = ae.HbmTensor | ae.HbmTensorView | ae.HbmTensorViewMut
_IN_DM = ae.DmTensor | ae.DmTensorView | ae.DmTensorViewMut
_I32, _F32 = ae.ClipBinaryOpI32, ae.ClipBinaryOpF32
_SUMMED = ae.i8, ae.i16, ae.i32, ae.f8e4m3, ae.f8e5m2, ae.bf16, ae.f32
_OPS = {"add": (_I32.ADD_FXP, _F32.ADD), "max": (_I32.MAX, _F32.MAX), "min": (_I32.MIN, _F32.MIN)}


class _Group:
    """The chips or the clusters, and what they do with tensors in DM."""

    def __init__(
        self, name: str, ctx: ae.Context, x: Any, level: Level, op: Op | None = None
    ) -> None:
        if not isinstance(ctx, ae.Context) or not isinstance(x, _IN_HBM | _IN_DM):
            raise ae.ArgumentError(f"{name} takes a context and a tensor in HBM or DM, not {x!r}")
        if level not in ("chip", "cluster") or op not in (None, *_OPS):
            raise ae.ArgumentError(
                f'{name} takes across="chip" or "cluster", and op="add", "max" or "min"'
            )
        if level == "cluster" and isinstance(x, _IN_HBM):
            raise ae.ArgumentError(f"{name} across clusters takes a tensor in DM; load it first")
        self.name, self.ctx, self.level, self.op = name, ctx, level, op or "add"
        self.mapping: ae.Mapping = getattr(x, level)
        self.count, self.members = self.mapping.size, range(self.mapping.size)
        if op and not all(isinstance(self.mapping.map(member), dict) for member in self.members):
            raise ae.MappingError(f"{name} needs every {level} live, unlike in `{self.mapping}`")
        if op and x.dtype not in _SUMMED:
            raise ae.ArgumentError(
                f"{name} takes {', '.join(map(str, _SUMMED))}, not {x.dtype}; convert it first"
            )
        self._x, self.in_hbm = x, isinstance(x, _IN_HBM)

    def parts(self) -> tuple[ae.Mapping, ae.Mapping]:
        """The element as one part for each member, and the cells of a part."""
        element, word = self._x.element, self.ctx.spec.write_bytes
        bits = 4 if self._x.dtype in (ae.i4, ae.f4e2m1) else 8 * self._x.dtype.itemsize
        step = self.count * max(1, (8 if self.in_hbm else 8 * word) // bits)
        if element.size % step:
            whole = f" of whole {word}-byte words" * (not self.in_hbm)
            raise ae.MappingError(
                f"{self.name} cuts element `{element}` into {self.count} equal parts{whole}, but "
                f"it has {element.size} cells; pad it to {element.size + -element.size % step}"
            )
        cells = element.size // self.count
        outer, inner = element.apply("/", cells), element.apply("%", cells)
        return outer.simplified(), inner.simplified()

    def flat(self, parts: int) -> Any:
        """The tensor as `_part, _cell` of each `_member`. Its padding goes along with it."""
        x = self._x
        if not isinstance(x, ae.HbmTensor | ae.DmTensor) and "#" in f"{self.mapping}{x.element}":
            x = _copy(self.ctx, x)  # a tile's padding is not its own
        m = ae.axes(_member=self.count, _part=parts, _cell=x.element.size // parts)
        return x.view().reshape(**{self.level: m("_member")}, element=m("_part, _cell"))

    def shuffle(self, x: Any, source: Callable[[int], int]) -> ae.DmTensor:
        pattern = [source(member) % self.count for member in self.members]
        method = x.dm_chip_shuffle if self.level == "chip" else x.dm_cluster_shuffle
        shuffled: ae.DmTensor = method(self.ctx.tdma, pattern)
        return shuffled

    def pick(self, x: Any, part: Callable[[int], int]) -> ae.DmTensor:
        """Each member keeps its own choice of part."""
        sub = self.ctx.sub
        copy = (
            sub.parallel_copy_chip_slice
            if self.level == "chip"
            else sub.parallel_copy_cluster_slice
        )
        return copy(x, [part(i) % self.count for i in self.members], axis="_part", element="_cell")

    def combine(self, first: Any, second: Any) -> ae.DmTensor:
        both = pair(self.ctx.main, first, second)
        merged = both.vector_clip_zip(_OPS[self.op][both.dtype == ae.f32])
        return committed(merged, first.dtype, first.element)

    def reduce(self, x: Any) -> Any:
        """Every member combines the same values in the same order, so all get the same bits."""
        if self.count & self.count - 1 or self.op != "add":  # -0 and 0 tie for the greatest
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
        for step in self.members:
            received = self.shuffle(self.pick(x, _behind(-step)), _behind(step))
            received.to_dm_view(self.ctx.tdma, arrived.view_mut().tile(step, index="_part"))
        return (self.pick(arrived, _behind(member)) for member in self.members)

    def joined(self, x: Any, parts: Iterator[ae.DmTensor]) -> ae.DmTensor:
        """A tensor with one part for each member, which has the slices of `x`."""
        m = ae.axes(_from=self.count, **dict(x.element.scope))
        out = ae.DmTensor.new(self.ctx, x.dtype, **_levels(x) | {"element": m("_from, _cell")})
        for member, part in enumerate(parts):
            part.to_dm_view(self.ctx.tdma, out.view_mut().tile(member, index="_from"))
        return out

    def reduce_in_hbm(self, parts: int, gathers: bool) -> ae.HbmTensor:
        """Each chip loads its own part from all chips and reduces it, a block at a time.

        With one part, every chip does all of the work. If it `gathers`, it stores to all chips.
        """
        tdma, spec, x = self.ctx.tdma, self.ctx.spec, self.flat(parts)
        m, cells = ae.axes(**dict(x.element.scope)), Term("_cell", x.element.size // parts)
        owners, slices = "_part" if parts > 1 else str(self.count), max(spec.slice_counts)
        chip, element = (self.count, "_part, _cell") if gathers else (owners, "_cell")
        out = ae.HbmTensor.new(self.ctx, x.dtype, chip=m(chip), element=m(element))
        most = max(1, spec.dm_bytes // (2 * 16 * (self.count + 1) * x.dtype.itemsize))
        for start, some in cells.blocks(slices * 16 << most.bit_length() - 1):
            outer, inner = some.split(16 * -(-some.size // (16 * slices)))
            where = {"chip": owners, "cluster": "1", "slice": f"{outer} # {slices}"}
            total = self._total(block(x, cells, start, some), where, inner)
            total.to_hbm_view(tdma, block(out.view_mut(), cells, start, some))
        return out

    def _total(self, view: Any, where: dict[str, str], cells: Term) -> ae.DmTensor:
        tdma = self.ctx.tdma
        if view.dtype in INTEGERS:  # the reducer's sums would saturate
            each = (
                view.chip_tile(i).to_dm(tdma, **where, element=cells.text) for i in self.members
            )
            return reduce(self.combine, cast(Iterator[ae.DmTensor], each))
        stream = self.ctx.main.begin(view.to_dm(tdma, **where, element=f"_member, {cells}"))
        stream = stream.fetch(time=f"{cells} / 8, _member", packet=f"{cells} % 8").fetch_cast(
            ae.f32
        )
        stream = stream.collect().vector_init().vector_intra_slice_tag(ae.TagMode.ZERO)
        op = ae.IntraSliceReduceOpF32[self.op.upper()]
        total = stream.vector_narrow_split().vector_intra_slice_reduce(op, axis="_member")
        return committed(total.vector_widen_concat(), view.dtype, cells.text)

    def move_in_hbm(self, parts: int) -> ae.HbmTensor:
        """Each chip takes its own part from all chips, or with one part, everything."""
        flat, chip = self.flat(parts), "_part" if parts > 1 else str(self.count)
        moved: ae.HbmTensor = flat.to_hbm(self.ctx.tdma, chip=chip, element="_member, _cell")
        return moved


def _always(member: int) -> Callable[[int], int]:
    return lambda _: member


def _behind(steps: int) -> Callable[[int], int]:
    return lambda member: member - steps


def _levels(x: Any) -> dict[str, Any]:
    return {level: getattr(x, level) for level in ("chip", "cluster", "slice", "element")}


def _joined(outer: ae.Mapping, inner: ae.Mapping) -> ae.Mapping:
    return ae.axes(**dict((*outer.scope, *inner.scope)))(f"{outer}, {inner}")


def _copy(ctx: ae.Context, x: Any) -> Any:
    return x.to_dm(ctx.tdma) if isinstance(x, _IN_DM) else x.to_hbm(ctx.tdma)


def all_reduce(ctx: ae.Context, x: Any, op: Op = "add", across: Level = "chip") -> Any:
    """Every chip or cluster gets the reduction of all their tensors, under the same mappings."""
    group = _Group("all_reduce", ctx, x, across, op)
    if group.count == 1:
        return _copy(ctx, x)
    if isinstance(x, _IN_DM):
        return group.reduce(x)
    parts = 1 if x.element.size % group.count else group.count
    return group.reduce_in_hbm(parts, True).reshape(chip=x.chip, element=x.element)


def reduce_scatter(ctx: ae.Context, x: Any, op: Op = "add", across: Level = "chip") -> Any:
    """Member `i` gets the reduction of part `i`. The element's outermost part maps the members."""
    group = _Group("reduce_scatter", ctx, x, across, op)
    if group.count == 1:
        return _copy(ctx, x)
    (axis, element), count = group.parts(), group.count
    out = group.reduce_in_hbm(count, False) if group.in_hbm else group.scatter(group.flat(count))
    return out.reshape(**{across: axis}, element=element)


def all_gather(ctx: ae.Context, x: Any, across: Level = "chip") -> Any:
    """Every member gets all their tensors. The members' mapping goes outermost in the element."""
    group = _Group("all_gather", ctx, x, across)
    if group.in_hbm:
        out: Any = group.move_in_hbm(1)
    else:
        out = group.joined(flat := group.flat(1), group.gather(flat))
    return out.reshape(**{across: group.count}, element=_joined(group.mapping, x.element))


def all_to_all(ctx: ae.Context, x: Any, across: Level = "chip") -> Any:
    """Part `j` of member `i` becomes part `i` of member `j`, so their mappings change places."""
    group = _Group("all_to_all", ctx, x, across)
    if group.count == 1:
        return _copy(ctx, x)
    axis, element = group.parts()
    if group.in_hbm:
        out: Any = group.move_in_hbm(group.count)
    else:
        out = group.joined(flat := group.flat(group.count), group.exchange(flat))
    return out.reshape(**{across: axis}, element=_joined(group.mapping, element))
