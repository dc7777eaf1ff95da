"""Plans a gather or scatter: finds the table's indexed axis, and pairs rows with index cells."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from accel_emu.backend.rows import INDEX, TABLE
from accel_emu.errors import HardwareRuleError, MappingError
from accel_emu.layout import regions
from accel_emu.layout.digits import Digit, Digits, all_digits, find_run, size_of, to_expression
from accel_emu.layout.expression import Axis, Padding
from accel_emu.layout.mapping import Mapping, check_axis_sizes
from accel_emu.layout.nest import Uneven
from accel_emu.layout.plan import Plan, first_copy, follow, live_boxes
from accel_emu.machine.shape import Shape, pair_numbers


class RowPlan(NamedTuple):
    plan: Plan  # positions, in the columns of `backend.rows`, as if every index were 0
    table_rows: int
    row_stride: int


class _Span(NamedTuple):
    """The part of an axis from one step up to another."""

    axis: Axis
    step: int
    extent: int


def _spans(digits: Digits) -> list[_Span]:
    return [_Span(d.base, d.step, d.extent) for d in all_digits(digits) if isinstance(d.base, Axis)]


def _without(spans: Iterable[_Span], removed: Iterable[_Span]) -> list[_Span]:
    left = list(spans)
    for axis, step, extent in removed:
        pieces = []
        for span in left:
            if span.axis == axis:
                pieces.append(span._replace(extent=min(span.extent, step)))
                span = span._replace(step=max(span.step, extent))
            pieces.append(span)
        left = [span for span in pieces if span.step < span.extent]
    return left


def _indexed_axis(rows: Shape, table: Shape, selector: Digits, context: str) -> Digits:
    """The part of the table's elements that a row does not span. Empty if it has one row."""
    payload = _without(_spans(rows.digits), _spans(selector))
    found = _without(_spans(table["element"].digits), payload)
    if len(found) > 1:
        found = _without(found, _spans(rows.digits))  # the others are batch axes
    digits = tuple(Digit(axis, step, -(-extent // step)) for axis, step, extent in found)
    if len(found) > 1 or any(extent % step for _, step, extent in found):
        raise MappingError(
            f"{context}: the index chooses along one term of the table, but the rows leave "
            f"`{to_expression(digits)}` of `{table['element']}` open; reshape the table so that "
            "this is one axis, or add the missing terms to the rows"
        )
    return digits


@lru_cache(maxsize=1024)
def plan_rows(
    rows: Shape, table: Shape, index: Shape, key: Mapping | None, operation: str
) -> RowPlan:
    """`key` is the part of a scatter's source that the index runs over; a gather has none."""
    check_axis_sizes(rows.mapping, table.mapping, index.mapping)
    context = f"{operation} of rows ({rows}) with table ({table}) and index ({index})"
    for name, shape in (("table", table), ("index", index)):
        if not shape["chip"].equivalent(rows["chip"]):
            raise HardwareRuleError(
                f"{operation} works within each chip, but the {name} has chip `{shape['chip']}` "
                f"and the rows have `{rows['chip']}`; give all three one chip mapping"
            )
    if key is not None:
        local = _spans(rows["slice"].digits) + _spans(rows["element"].digits)
        if _without(_spans(key.digits), local) or _without(
            _spans(key.digits), _spans(index.digits)
        ):
            raise MappingError(
                f"{context}: key `{key}` must lie within the source's slice and element, "
                "and within the index"
            )
    chooser = _indexed_axis(rows, table, index.digits if key is None else key.digits, context)
    leader, in_table, in_index = pair_numbers(rows, table, index)
    table_rows, row_stride = 1, table.pitch
    if chooser:
        if not (found := find_run(in_table, chooser)):
            raise MappingError(
                f"{context}: `{to_expression(chooser)}` is not one term of the table"
            )
        outer, (run,), inner = found
        table_rows, row_stride = run.live, size_of(inner)
        in_table = (*outer, Digit(None, 1, 1, ((run.size, Padding.TOP),)), *inner)
    try:
        nests = follow(leader if key is None else first_copy(leader), in_table, in_index)
    except Uneven:
        raise MappingError(f"{context}: they cut an axis with no common refinement") from None

    if regions.subtract(live_boxes(first_copy(in_index)), regions.boxes(nests, INDEX)):
        raise MappingError(f"{context}: the rows lack a part of the index's axes; add it to them")
    loops = (loop for nest in nests for loop in nest.loops)
    if key is not None and any(not (s[TABLE] or s[INDEX]) for _, s in loops):
        raise MappingError(
            f"{context}: the source has a part that is in neither the table nor the index, "
            "so its cells would overwrite each other"
        )
    return RowPlan(Plan(tuple(nest.append({INDEX: 1}) for nest in nests)), table_rows, row_stride)
