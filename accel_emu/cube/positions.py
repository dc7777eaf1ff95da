"""The built-in positions and sizes. The sizes of a cube are plain Python integers."""

from collections.abc import Callable
from typing import Any, NoReturn

from accel_emu.cube.tracer import Tracer, current
from accel_emu.cube.values import Scalar
from accel_emu.errors import KernelError
from accel_emu.ir import cube_nodes
from accel_emu.ir.builder import Value
from accel_emu.ir.cube_nodes import PLANE_DIM
from accel_emu.ir.nodes import Register
from accel_emu.layout.dtypes import i32

MOST_COUNTS = 2**31 - 1, 65535, 65535


class Builtin:
    """Stands for a value that a kernel's code gets when it names this."""

    def __init__(self, make: Callable[[Tracer], Any]) -> None:
        self._make = make

    def resolve(self) -> Any:
        return self._make(current())

    def __bool__(self, *_: Any) -> NoReturn:
        raise KernelError(
            "positions and sizes have values only in a @cube.kernel or a @cube.function"
        )

    __index__ = __eq__ = __lt__ = __add__ = __mul__ = __bool__
    __hash__ = object.__hash__


def _register(b: Tracer, register: Register, low: int, high: int) -> Scalar:
    return Scalar(Value(b, register), i32, (low, high))


def _within(scalar: Scalar, low: int, high: int) -> Scalar:
    """With bounds that the launch's limits give."""
    return Scalar(scalar.value, scalar.dtype, (max(low, scalar.low), min(high, scalar.high)))


def _index(b: Tracer, scalar: Scalar, low: int = 0) -> Scalar:
    """A launch with more units than an i32 counts has i64 positions."""
    return Scalar(scalar.value, b.index_type, (low, 2 ** (8 * b.index_type.itemsize - 1) - 1))


def lane(b: Tracer) -> Scalar:
    return _register(b, cube_nodes.LANE, 0, min(PLANE_DIM, b.cube.units) - 1)


def _plane(b: Tracer) -> Scalar:
    return _register(b, cube_nodes.PLANE, 0, b.cube.planes - 1)


def unit(b: Tracer) -> Scalar:
    return _within(_plane(b) * PLANE_DIM + lane(b), 0, b.cube.units - 1)


def _unit_along(b: Tracer, axis: int) -> Scalar:
    dim = b.cube.dim
    step = (1, dim[0], dim[0] * dim[1])[axis]
    if axis == 0 and dim[0] % PLANE_DIM == 0:
        return _within(_plane(b) % (dim[0] // PLANE_DIM) * PLANE_DIM + lane(b), 0, dim[0] - 1)
    # Where a plane lies in one row, the row is seen to be the same for all its units.
    steps = _plane(b) // (step // PLANE_DIM) if step % PLANE_DIM == 0 else unit(b) // step
    return _within(steps if steps.high < dim[axis] else steps % dim[axis], 0, dim[axis] - 1)


def _cube_along(b: Tracer, axis: int) -> Any:
    return _register(b, cube_nodes.CUBE[axis], 0, MOST_COUNTS[axis] - 1).cast(b.index_type)


def _count_along(b: Tracer, axis: int) -> Any:
    return _register(b, cube_nodes.COUNTS[axis], 1, MOST_COUNTS[axis]).cast(b.index_type)


def _cube(b: Tracer) -> Scalar:
    x, y, z = (_cube_along(b, axis) for axis in range(3))
    return _index(b, (z * _count_along(b, 1) + y) * _count_along(b, 0) + x)


def _absolute_along(b: Tracer, axis: int) -> Scalar:
    return _index(b, _cube_along(b, axis) * b.cube.dim[axis] + _unit_along(b, axis))


def _absolute(b: Tracer) -> Scalar:
    """In the row-major order of the whole grid's units."""
    x, y, z = (_absolute_along(b, axis) for axis in range(3))
    width, height = (_count_along(b, axis) * b.cube.dim[axis] for axis in range(2))
    return _index(b, (z * height + y) * width + x)


def _along(make: Callable[[Tracer, int], Any]) -> list[Any]:
    return [Builtin(lambda b, axis=axis: make(b, axis)) for axis in range(3)]  # type: ignore[misc]


UNIT_POS: Any = Builtin(unit)
UNIT_POS_PLANE: Any = Builtin(lane)
PLANE_POS: Any = Builtin(_plane)
CUBE_POS: Any = Builtin(_cube)
ABSOLUTE_POS: Any = Builtin(_absolute)
CHIP_POS: Any = Builtin(lambda b: _register(b, cube_nodes.CHIP, 0, 2**31 - 1))
CUBE_DIM: Any = Builtin(lambda b: b.cube.units)
CUBE_COUNT: Any = Builtin(
    lambda b: _index(b, _count_along(b, 0) * _count_along(b, 1) * _count_along(b, 2), 1)
)
UNIT_POS_X, UNIT_POS_Y, UNIT_POS_Z = _along(_unit_along)
CUBE_POS_X, CUBE_POS_Y, CUBE_POS_Z = _along(_cube_along)
ABSOLUTE_POS_X, ABSOLUTE_POS_Y, ABSOLUTE_POS_Z = _along(_absolute_along)
CUBE_DIM_X, CUBE_DIM_Y, CUBE_DIM_Z = _along(lambda b, axis: b.cube.dim[axis])
CUBE_COUNT_X, CUBE_COUNT_Y, CUBE_COUNT_Z = _along(_count_along)
