"""Counted loops, for a kernel's `for` and for the library's own."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from accel_emu.cube import maths, types
from accel_emu.cube.arithmetic import select
from accel_emu.cube.casts import as_scalar, coerce, common_type
from accel_emu.cube.tracer import current
from accel_emu.cube.values import Scalar, Traced
from accel_emu.errors import ArgumentError, KernelError
from accel_emu.ir import nodes
from accel_emu.layout.dtypes import i32

MOST_UNROLLED = 4096


@dataclass(eq=False)
class Range(Traced):
    start: Any
    stop: Any
    step: Any = 1

    def __reversed__(self) -> "Range":
        steps = (self.stop - self.start - select(self.step > 0, 1, -1)) // self.step
        return Range(self.start + steps * self.step, self.start - self.step, -self.step)

    def __iter__(self) -> Any:
        raise KernelError(
            "this range is known only when the kernel runs, so only `for` can walk it"
        )


@dataclass(eq=False)
class Numbered(Traced):
    """`enumerate` of a slice."""

    items: Any
    start: Any = 0


class Counter:
    """Counts a range's passes from 0, so that the count is the same for all of a plane's units."""

    def __init__(self, steps: Range | range) -> None:
        b, ends = current(), [as_scalar(each) for each in (steps.start, steps.stop, steps.step)]
        if any(each.is_float for each in ends):
            raise KernelError("range() takes integers")
        low, high = min(each.low for each in ends), max(each.high for each in ends)
        dtype = types.promote(common_type(ends, widens=True)[0], i32)
        dtype = dtype if types.holds(dtype, low, high) else types.holding(low, high) or dtype
        self._start, stop, self._step = start, _, step = [coerce(each, dtype) for each in ends]
        b.refuse_where(step == 0, lambda: ArgumentError("the step of range() is zero"))
        unsigned, rises = f"u{8 * dtype.itemsize}", step > 0
        first, last = select(rises, start, stop), select(rises, stop, start)
        distance = select(first < last, (last - first).cast(unsigned), 0)
        size = maths.max(maths.abs(step).cast(unsigned), 1)
        is_unit = size.constant() == 1
        self._count = distance if is_unit else select(distance > 0, (distance - 1) // size + 1, 0)
        self.trips: int | None = -(-max(0, last.high - first.low) // size.low)
        is_rising = rises.constant()
        self._bounds = first.low + (is_rising is False), last.high - (is_rising is True)
        self._number = b.variable(self._count.value.type)

    def begin_pass(self) -> tuple[Scalar, Scalar]:
        """Whether the range has more, and its value."""
        self._now = now = Scalar(self._number.get(), self._count.dtype)
        value = self._start + now.cast(self._start.dtype) * self._step
        bounds = self._bounds if self._bounds[0] <= self._bounds[1] else None
        return now < self._count, Scalar(value.value, value.dtype, bounds)

    def end_pass(self) -> None:
        self._number.set(self._now.value + 1)


@contextmanager
def repeat(count: Any) -> Iterator[Scalar]:
    b = current()
    with b.block() as done:
        counter = Counter(Range(0, count))
        b.emit(loop := nodes.Loop([], counter.trips))
        with b.inside(loop.body):
            more, index = counter.begin_pass()
            b.leave(done, ~more.value)
            yield index
            counter.end_pass()


def unroll(*steps: Any) -> tuple[Any, ...]:
    """A loop over this is unrolled, so its variable is a constant.

    It takes what `range` takes, or anything that can be iterated.
    """
    is_iterable = len(steps) == 1 and hasattr(steps[0], "__iter__")
    items = steps[0] if is_iterable else range(*(_known(each) for each in steps))
    if isinstance(items, Range):
        items = range(*map(_known, (items.start, items.stop, items.step)))
    return bounded(items)


def _known(number: Any) -> Any:
    known = number.constant() if isinstance(number, Scalar) else None
    return number if known is None else known


def bounded(items: Any) -> tuple[Any, ...]:
    found = tuple(item for item, _ in zip(items, range(MOST_UNROLLED + 1), strict=False))
    if len(found) > MOST_UNROLLED:
        raise KernelError(f"at most {MOST_UNROLLED:,} passes can be unrolled; loop over a range")
    return found
