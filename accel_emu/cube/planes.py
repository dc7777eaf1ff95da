"""Operations across the active units of a plane: those that have come the same way."""

from collections.abc import Callable
from typing import Any

from accel_emu.cube import arithmetic, maths, positions, types
from accel_emu.cube.arithmetic import select
from accel_emu.cube.casts import (
    as_float,
    as_scalar,
    bits_of,
    from_bits,
    from_float,
    from_integer,
    truth,
)
from accel_emu.cube.tracer import current
from accel_emu.cube.values import Scalar, Vector, elementwise
from accel_emu.errors import OutOfBoundsError
from accel_emu.ir import cube_nodes
from accel_emu.ir.cube_nodes import PLANE_DIM
from accel_emu.ir.nodes import U32
from accel_emu.layout.dtypes import i32, u32


def _lane() -> Scalar:
    return positions.lane(current())


def _typed(value: Any) -> Scalar:
    return arithmetic.unite([value])[0][0]


def vote(condition: Any = True) -> Scalar:
    """A bit for each active unit for which it holds."""
    test = truth(condition).value.operand
    return Scalar(current().define(U32, lambda result: cube_nodes.Ballot(result, test)), u32)


def sync_plane() -> None:
    current().emit(cube_nodes.SyncPlane())


def plane_ballot(condition: Any) -> Vector:
    """Four words, as in CubeCL. A plane has 32 units, so the last three are zero."""
    return Vector([vote(condition), 0, 0, 0])


def plane_any(condition: Any) -> Any:
    return elementwise(lambda each: vote(each) != 0, condition)


def plane_all(condition: Any) -> Any:
    return elementwise(lambda each: vote(~truth(each)) == 0, condition)


def plane_elect() -> Any:
    """True in the lowest active unit."""
    return maths.trailing_zeros(vote()) == _lane()


def _exchange(value: Any, source: Scalar) -> Any:
    lane = source.cast(i32).value.operand

    def on_scalar(number: Any) -> Scalar:
        bits = bits_of(scalar := _typed(number))
        taken = current().define(
            bits.type, lambda result: cube_nodes.Exchange(result, bits.operand, lane)
        )
        return from_bits(taken, scalar.dtype)

    return elementwise(on_scalar, value)


def plane_shuffle(value: Any, src_lane: Any) -> Any:
    """The value of a lane, counted modulo 32. If that lane is not active, the unit's own."""
    return _exchange(value, as_scalar(src_lane).as_index() & PLANE_DIM - 1)


def plane_broadcast(value: Any, index: Any) -> Any:
    lane = arithmetic.check_index(index, PLANE_DIM, "a plane")
    current().refuse_where(
        vote() >> lane & 1 == 0,
        lambda n: OutOfBoundsError(f"lane {n} is not active here, so it has nothing to broadcast"),
        lane,
    )
    return _exchange(value, lane)


def _or_own(value: Any, source: Scalar) -> Any:
    return _exchange(value, select((source >= 0) & (source < PLANE_DIM), source, _lane()))


def plane_shuffle_xor(value: Any, mask: Any) -> Any:
    return _or_own(value, _lane() ^ as_scalar(mask).as_index())


def plane_shuffle_up(value: Any, delta: Any) -> Any:
    """The value of the lane `delta` below. The lowest lanes keep their own."""
    return _or_own(value, _lane() - as_scalar(delta).as_index())


def plane_shuffle_down(value: Any, delta: Any) -> Any:
    return _or_own(value, _lane() + as_scalar(delta).as_index())


def _summable(number: Any) -> Scalar:
    scalar = _typed(number)
    counted: Scalar = scalar.cast(i32) if scalar.dtype == types.boolean else scalar
    return counted


def _reduction(operation: str) -> Callable[[Any], Any]:
    def on_scalar(number: Any) -> Scalar:
        scalar = _summable(number)
        value = as_float(scalar) if scalar.is_float else scalar.value
        total = current().define(
            value.type, lambda result: cube_nodes.Reduce(result, operation, value.operand)
        )
        return (
            from_float(total, scalar.dtype)
            if scalar.is_float
            else from_integer(total, scalar.dtype)
        )

    return lambda value: elementwise(on_scalar, value)


def _scan(operation: str, identity: int | None = None) -> Callable[[Any], Any]:
    def on_scalar(number: Any) -> Scalar:
        total, lane = _summable(number), _lane()
        # Each unit points at the active one before it, and every step doubles the reach.
        before = previous = 31 - maths.leading_zeros(vote() & (as_scalar(1).cast(u32) << lane) - 1)
        for _ in range(PLANE_DIM.bit_length() - 1):
            joined = arithmetic.binary(operation, _or_own(total, before), total)
            total, before = select(before < 0, total, joined), _or_own(before, before)
        result: Scalar = (
            total if identity is None else select(previous < 0, identity, _or_own(total, previous))
        )
        return result

    return lambda value: elementwise(on_scalar, value)


plane_sum, plane_prod, plane_min, plane_max = map(_reduction, ("add", "mul", "min", "max"))
plane_inclusive_sum, plane_exclusive_sum = _scan("add"), _scan("add", 0)
plane_inclusive_prod, plane_exclusive_prod = _scan("mul"), _scan("mul", 1)
