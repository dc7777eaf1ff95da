"""Matrix products by a whole plane, on fragments that are spread over its units."""

import enum as _enum
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accel_emu.cube import planes, types
from accel_emu.cube.casts import as_scalar
from accel_emu.cube.loops import repeat
from accel_emu.cube.slices import Array, Slice
from accel_emu.cube.tracer import current
from accel_emu.cube.values import Scalar, Traced, known_integer
from accel_emu.errors import HardwareRuleError, KernelError
from accel_emu.ir import cube_nodes, walk
from accel_emu.ir.builder import Value
from accel_emu.ir.cube_nodes import PLANE_DIM
from accel_emu.ir.nodes import I32, Register
from accel_emu.layout.dtypes import bf16, f16, f32, i8, i32
from accel_emu.tiles.strided_tile import MatrixLayout, StridedTile

__all__ = [
    "Matrix",
    "MatrixIdent",
    "MatrixLayout",
    "cast",
    "execute",
    "fill",
    "load",
    "load_with_layout",
    "store",
]

_SHAPES = (16, 16, 16), (32, 8, 16), (8, 32, 16), (16, 8, 16)
_SUMS = {f16: (f32, f16), bf16: (f32,), i8: (i32,)}


class MatrixIdent(_enum.Enum):
    A = "a"
    B = "b"
    ACCUMULATOR = "c"


class Matrix(Traced):
    """A is m x k, B is k x n and an accumulator is m x n. `layout` is that of what it loads."""

    def __init__(
        self,
        ident: MatrixIdent,
        m: int,
        n: int,
        k: int,
        layout: MatrixLayout | None = None,
        dtype: Any = None,
    ) -> None:
        if not isinstance(ident, MatrixIdent) or not isinstance(layout, MatrixLayout | None):
            raise KernelError(
                f"a matrix takes a MatrixIdent and a MatrixLayout, not {ident!r}, {layout!r}"
            )
        self.shape = m, n, k = tuple(
            known_integer(each, "a matrix's size", 1) for each in (m, n, k)
        )
        if self.shape not in _SHAPES:
            raise HardwareRuleError(
                f"(m, n, k) is {self.shape}, but tensor cores take one of {_SHAPES}"
            )
        is_sum = ident is MatrixIdent.ACCUMULATOR
        self.ident, self.layout = ident, layout
        self.dtype = types.as_dtype((f32 if is_sum else f16) if dtype is None else dtype)
        allowed = (f32, f16, bf16, i32) if is_sum else tuple(_SUMS)
        if self.dtype not in allowed:
            raise HardwareRuleError(
                f"{ident} holds {', '.join(map(types.name, allowed))}, not {types.name(self.dtype)}"
            )
        # The instruction has 16 rows, so a product of 8 is worked out transposed.
        self.is_transposed = m == 8
        self.role = (
            {"a": "b", "b": "a"}.get(ident.value, "c") if self.is_transposed else ident.value
        )
        m, n = (n, m) if self.is_transposed else (m, n)
        self.rows, self.columns = {"a": (m, k), "b": (k, n), "c": (m, n)}[self.role]
        self.count = self.rows * self.columns // PLANE_DIM
        self.fragment: Slice = Array.new(self.dtype, self.count)

    @classmethod
    def uninitialized(cls, *arguments: Any, **options: Any) -> "Matrix":
        return cls(*arguments, **options)

    @classmethod
    def from_value(
        cls,
        ident: MatrixIdent,
        m: int,
        n: int,
        k: int,
        layout: MatrixLayout | None,
        value: Any,
        dtype: Any = None,
    ) -> "Matrix":
        matrix = cls(ident, m, n, k, layout, dtype or getattr(value, "dtype", None))
        fill(matrix, value)
        return matrix

    @classmethod
    def from_slice(
        cls,
        ident: MatrixIdent,
        m: int,
        n: int,
        k: int,
        layout: MatrixLayout,
        source: Slice,
        stride: Any,
    ) -> "Matrix":
        matrix = cls(ident, m, n, k, layout, source.dtype)
        load(matrix, source, stride)
        return matrix

    def __repr__(self) -> str:
        return f"a {types.name(self.dtype)} matrix {self.ident.name} of (m, n, k) = {self.shape}"


def _check_plane(operation: str, *matrices: Any) -> None:
    for each in matrices:
        if not isinstance(each, Matrix):
            raise KernelError(f"cmma.{operation} takes a cmma.Matrix, not {each!r}")
    active = planes.vote()
    current().refuse_where(
        active != 2**PLANE_DIM - 1,
        lambda mask: HardwareRuleError(
            f"cmma.{operation} needs a whole plane, but only {mask.bit_count()} units are here"
        ),
        active,
    )


@contextmanager
def _cells(matrix: Matrix, layout: Any) -> Iterator[tuple[Scalar, Scalar, Scalar]]:
    """A loop over a unit's elements, with each one's strided and contiguous coordinate."""
    if not isinstance(layout, MatrixLayout):
        raise KernelError(f"{matrix} needs a MatrixLayout here, not {layout!r}")
    b = current()
    with repeat(matrix.count) as element:
        results = Register(I32, b.name()), Register(I32, b.name())
        b.emit(
            cube_nodes.FragmentPlace(results, matrix.role, matrix.columns, element.value.operand)
        )
        row, column = (
            Scalar(Value(b, each), i32, (0, size - 1))
            for each, size in zip(results, (matrix.rows, matrix.columns), strict=True)
        )
        swaps = matrix.is_transposed != (layout is MatrixLayout.COL_MAJOR)
        yield (element, column, row) if swaps else (element, row, column)
        for each in walk.flatten(b.statements):
            if isinstance(each, cube_nodes.Effect):
                each.fragment = matrix.role


def _scalars(memory: Any, matrix: Matrix) -> Slice:
    if not isinstance(memory, Slice) or memory.space == "local":
        raise KernelError(f"a matrix lies in a tensor or in shared memory, not in {memory!r}")
    if memory.dtype != matrix.dtype:
        raise KernelError(
            f"{memory} holds {types.name(memory.dtype)}, but this is {matrix}; give the matrix "
            "that dtype=, or convert an accumulator with cmma.cast"
        )
    return memory.as_scalars()


def fill(matrix: Matrix, value: Any) -> None:
    _check_plane("fill", matrix)
    with repeat(matrix.count) as element:
        matrix.fragment[element] = value


def load(
    matrix: Matrix,
    source: Slice | StridedTile,
    stride: Any = None,
    layout: MatrixLayout | None = None,
) -> None:
    """From a slice whose rows, or columns, lie `stride` elements apart; or from a tile."""
    _check_plane("load", matrix)
    if not isinstance(source, StridedTile):
        scalars, step = _scalars(source, matrix), as_scalar(stride).as_index()
        with _cells(matrix, layout or matrix.layout) as (element, line, along):
            matrix.fragment[element] = scalars[line * step + along]
        return
    if stride is not None or (layout or matrix.layout) not in (None, source.layout):
        raise KernelError(
            f"the tile is {source.layout} with its own stride, and the load must agree"
        )
    _scalars(source.container, matrix)
    tile = source.with_vector_size(1)
    with _cells(matrix, tile.layout) as (element, line, along):
        matrix.fragment[element] = tile.get_vector(line, along)


load_with_layout = load


def store(output: Slice, matrix: Matrix, stride: Any, layout: MatrixLayout) -> None:
    _check_plane("store", matrix)
    scalars, step = _scalars(output, matrix), as_scalar(stride).as_index()
    with _cells(matrix, layout) as (element, line, along):
        scalars[line * step + along] = matrix.fragment[element]


def cast(matrix: Matrix, dtype: Any) -> Matrix:
    """A copy in another type."""
    _check_plane("cast", matrix)
    m, n, k = matrix.shape
    return _copied(matrix, Matrix(matrix.ident, m, n, k, matrix.layout, dtype))


def _copied(source: Matrix, target: Matrix) -> Matrix:
    with repeat(source.count) as element:
        target.fragment[element] = source.fragment[element]
    return target


def execute(a: Matrix, b: Matrix, c: Matrix, d: Matrix) -> None:
    """`d = a @ b + c`. `d` may be `c`."""
    _check_plane("execute", a, b, c, d)
    idents = [each.ident.value for each in (a, b, c, d)]
    if idents != [*"abcc"] or len({each.shape for each in (a, b, c, d)}) > 1 or a.dtype != b.dtype:
        raise KernelError(
            f"execute takes A, B and two accumulators of one shape, not {a}; {b}; {c}; {d}"
        )
    sums = _SUMS[a.dtype]
    if c.dtype not in sums or d.dtype not in sums:
        raise HardwareRuleError(
            f"products of {types.name(a.dtype)} are summed in {' or '.join(map(types.name, sums))}"
        )
    wide = c if c.dtype == sums[0] else cast(c, sums[0])
    total = d if d.dtype == sums[0] else cast(c, sums[0]) if wide is c else wide
    left, right = (b, a) if a.is_transposed else (a, b)
    memories = (
        left.fragment.memory,
        right.fragment.memory,
        wide.fragment.memory,
        total.fragment.memory,
    )
    current().emit(cube_nodes.MatrixProduct(a.dtype, c.rows, c.columns, memories))
    if total is not d:
        _copied(total, d)
