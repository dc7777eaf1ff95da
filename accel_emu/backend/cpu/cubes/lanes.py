"""A plane's 32 values, kept as scalars plus known offsets for as long as that is possible.

That is what turns `x[row * width + UNIT_POS_X]` into a plain vector load.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from accel_emu.ir.builder import Builder, Value
from accel_emu.ir.cube_nodes import PLANE_DIM
from accel_emu.ir.nodes import F64, I32, I64, U32, Constant, Type

MASK = Type("b", 1, PLANE_DIM)
NO_OFFSETS = (0,) * PLANE_DIM
RUN_COUNTS = 1, 2, 4
_BITWISE = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_FOLDED: dict[str, Callable[[int, int], int]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul,
    "shl": operator.lshift, "shr": operator.rshift, **_BITWISE,
}  # fmt: skip


class Runs(NamedTuple):
    """Each equal run of lanes has a base, and each lane adds its offset."""

    bases: tuple[Value, ...]
    offsets: tuple[int, ...] = NO_OFFSETS
    zeros: int = 0  # low bits that are clear in every base

    @property
    def type(self) -> Type:
        return self.bases[0].type

    @property
    def is_uniform(self) -> bool:
        return len(self.bases) == 1 and self.offsets == NO_OFFSETS

    @property
    def number(self) -> int | None:
        return _number(self.bases[0]) if self.is_uniform else None

    @property
    def has_no_carry(self) -> bool:
        """Whether the offsets only fill clear bits of the bases."""
        limit = 1 << min(self.zeros, self.type.bits - 1)
        return min(self.offsets) >= 0 and max(self.offsets) < limit


Held: TypeAlias = Runs | Value  # a `Value` has a lane for each unit


def _number(value: Value) -> int | None:
    operand = value.operand
    return operand.value if type(operand) is Constant and type(operand.value) is int else None


def _low_zeros(number: int) -> int:
    return (number & -number).bit_length() - 1 if number else 64


def _wrapped(number: int, type: Type) -> int:
    half = (1 << type.bits - 1) * (type.kind == "i")
    return (number + half) % (1 << type.bits) - half


def uniform(value: Value) -> Runs:
    number = _number(value)
    return Runs((value,), NO_OFFSETS, 0 if number is None else _low_zeros(number))


def scalar_of(held: Held) -> Value | None:
    return held.bases[0] if isinstance(held, Runs) and held.is_uniform else None


def bits(mask: Value) -> Value:
    return mask.bitcast(Type("u", mask.type.lanes))


def has_any(mask: Value) -> Value:
    return bits(mask) > 0


def lowest(word: Value) -> Value:
    """The number of the lowest set bit."""
    return word.apply("trailing_zeros").bitcast(I32)


class Lanes:
    def __init__(self, b: Builder) -> None:
        self.b = b
        self.numbers = Runs((b.constant(I32, 0),), tuple(range(PLANE_DIM)), 64)

    def vector(self, held: Held) -> Value:
        if not isinstance(held, Runs):
            return held
        b, (bases, offsets, _), type = self.b, held, held.type.vector(PLANE_DIM)
        if len(bases) > 1:
            spread = b.shuffle(bases, [n * len(bases) // PLANE_DIM for n in range(PLANE_DIM)])
        elif offsets != NO_OFFSETS and (number := _number(bases[0])) is not None:
            return b.constant(type, tuple(number + offset for offset in offsets))
        else:
            spread = bases[0].splat(PLANE_DIM)
        return spread if offsets == NO_OFFSETS else spread + b.constant(type, offsets)

    def at(self, held: Held, lane: Value) -> Value:
        scalar = scalar_of(held)
        return self.vector(held).extract(lane) if scalar is None else scalar

    @contextmanager
    def each(self, mask: Value, *values: Held) -> Iterator[list[Value]]:
        """A loop over the lanes of a mask that has some. Gives the lane, and then its values."""
        b, spilled = self.b, {}
        for at, held in enumerate(values):
            if scalar_of(held) is None:
                vector = self.vector(held)
                spilled[at] = b.local(vector.type.nbytes)
                b.store(spilled[at], 0, vector)
        left = b.variable(U32, bits(mask))
        with b.forever() as done:
            word = left.get()
            lane = lowest(word)
            yield [lane] + [
                b.load(x.type.vector(1), spilled[at], lane.convert(I64) * (x.type.bits // 8))
                if at in spilled
                else self.at(x, lane)
                for at, x in enumerate(values)
            ]
            left.set(word & word - 1)
            b.leave(done, left.get().equals(0))

    def _plain(self, name: str, values: Sequence[Value]) -> Value:
        first, type = values[0], values[-1].type
        if name in ("div", "rem") and not isinstance(values[1].operand, Constant):
            divisor = values[1].maximum(1)  # an idle lane's may be zero
            if type.lanes == 1 or type.bits == 64:
                return first.apply(name, divisor)
            # Few CPUs divide vectors of integers, and in f64 this is exact.
            quotient = (first.convert(F64) / divisor.convert(F64)).convert(type)
            return quotient if name == "div" else first - quotient * divisor
        if name in _FOLDED and type.kind in "iu" and type.lanes == 1:
            x, y = map(_number, values)
            if x is not None and y is not None and (name[:2] != "sh" or 0 <= y < type.bits):
                return self.b.constant(type, _wrapped(_FOLDED[name](_wrapped(x, type), y), type))
            if 0 in (x, y) and name in ("and", "mul"):
                return self.b.constant(type, 0)
            if 0 in (x, y) and name in ("add", "or", "xor"):
                return values[x == 0]
        return self.b.compute(name, *values)

    def rebased(self, runs: Runs, count: int) -> Runs:
        """With so many runs, the least offset of each being zero."""
        width, type = PLANE_DIM // count, runs.type
        least = [min(runs.offsets[n * width : (n + 1) * width]) for n in range(count)]
        bases = tuple(
            self._plain(
                "add", [runs.bases[n * len(runs.bases) // count], self.b.constant(type, by)]
            )
            for n, by in enumerate(least)
        )
        offsets = tuple(offset - least[n // width] for n, offset in enumerate(runs.offsets))
        return Runs(bases, offsets, min(runs.zeros, *map(_low_zeros, least)))

    def _linear(self, name: str, x: Runs, y: Runs) -> Runs | None:
        count = max(len(x.bases), len(y.bases))
        if name in ("add", "sub"):
            offsets, zeros = tuple(map(_FOLDED[name], x.offsets, y.offsets)), min(x.zeros, y.zeros)
        elif name == "mul" and x.number is not None and y.number is None:
            return self._linear(name, y, x)
        elif y.number is not None and (name == "mul" or 0 <= y.number < x.type.bits):
            factor = y.number if name == "mul" else 1 << y.number
            offsets, zeros = (
                tuple(each * factor for each in x.offsets),
                x.zeros + _low_zeros(factor),
            )
        else:
            return None
        if offsets != x.offsets and max(map(abs, offsets)) >= 1 << min(x.type.bits - 1, 28):
            return None
        return Runs(self._on_bases(name, count, x, y), offsets, min(zeros, 64))

    def _on_bases(self, name: str, count: int, *operands: Runs) -> tuple[Value, ...]:
        return tuple(
            self._plain(name, [each.bases[n * len(each.bases) // count] for each in operands])
            for n in range(count)
        )

    def _bitwise(self, name: str, x: Runs, y: Runs) -> Runs | None:
        """Where the offsets lie wholly below the bases, the two parts are worked on apart."""
        count, type = max(len(x.bases), len(y.bases)), x.type
        if not (x.has_no_carry and y.has_no_carry):
            return None
        if name == "shr":
            if (by := y.number) is None or not 0 <= by < type.bits:
                return None
            offsets = tuple(each >> by for each in x.offsets)
            return Runs(self._on_bases(name, count, x, y), offsets, max(0, x.zeros - by))
        if x.number is not None:
            x, y = y, x
        low = max(x.offsets + y.offsets).bit_length()
        if y.number is not None:
            high = self.b.constant(type, y.number >> low << low)
            y = uniform(high)._replace(offsets=(y.number % (1 << low),) * PLANE_DIM)
        if min(x.zeros, y.zeros) < low:
            return None
        zeros = (max if name == "and" else min)(x.zeros, y.zeros)
        offsets = tuple(map(_BITWISE[name], x.offsets, y.offsets))
        return Runs(self._on_bases(name, count, x, y), offsets, zeros)

    def _integer(self, name: str, x: Runs, y: Runs) -> Runs | None:
        if name in ("add", "sub", "mul", "shl") and (found := self._linear(name, x, y)):
            return found
        is_bitwise = name in _BITWISE or name == "shr"
        if is_bitwise and (found := self._bitwise(name, x, y)):
            return found
        for count in RUN_COUNTS:
            if count >= max(len(x.bases), len(y.bases)):
                parts = [each if each.is_uniform else self.rebased(each, count) for each in (x, y)]
                if is_bitwise and (found := self._bitwise(name, *parts)):
                    return found
                if all(each.offsets == NO_OFFSETS for each in parts):
                    zeros = min(64, sum(each.zeros for each in parts)) * (name == "mul")
                    return Runs(self._on_bases(name, count, *parts), NO_OFFSETS, zeros)
        return None

    def compute(self, name: str, *arguments: Held) -> Held:
        runs = [each for each in arguments if isinstance(each, Runs)]
        if len(runs) == len(arguments):
            if name == "copy":
                return runs[0]
            if name in _FOLDED and runs[0].type.kind in "iu":
                found = self._integer(name, *runs)
                if found:
                    return found
            elif all(each.is_uniform for each in runs):
                zeros = min(each.zeros for each in runs[1:]) if name == "select" else 0
                return Runs(self._on_bases(name, 1, *runs), NO_OFFSETS, zeros)
        return self._plain(name, [self.vector(each) for each in arguments])

    def convert(self, held: Held, type: Type) -> Held:
        if isinstance(held, Runs):
            source = held.type
            if source.kind in "iu" and type.kind in "iu":
                if type.bits == source.bits or held.has_no_carry:
                    return held._replace(bases=tuple(self._retyped(x, type) for x in held.bases))
            elif held.is_uniform:
                return Runs((held.bases[0].convert(type),))
        return self.vector(held).convert(type)

    def _retyped(self, value: Value, type: Type) -> Value:
        if (number := _number(value)) is None:
            return value.convert(type)
        return self.b.constant(type, _wrapped(_wrapped(number, value.type), type))

    def bitcast(self, held: Held, type: Type) -> Held:
        if "f" not in (held.type.kind, type.kind):
            return self.convert(held, type)
        scalar = scalar_of(held)
        return self.vector(held).bitcast(type) if scalar is None else Runs((scalar.bitcast(type),))
