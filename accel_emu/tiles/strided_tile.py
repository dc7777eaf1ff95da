"""`StridedTile`: a matrix inside a stage, perhaps swizzled."""

import enum
import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from accel_emu.errors import ArgumentError, HardwareRuleError, OutOfBoundsError, ReadOnlyError
from accel_emu.layout.swizzle import Swizzle, SwizzleMode, widened
from accel_emu.machine.machine import integer
from accel_emu.tiles import coordinates
from accel_emu.tiles.containers import Container, Matrix
from accel_emu.tiles.operands import values_for


class MatrixLayout(enum.Enum):
    ROW_MAJOR = enum.auto()
    COL_MAJOR = enum.auto()


class StageMemoryConfig(NamedTuple):
    """The tiles of a stage. Their sizes count elements."""

    tile_rows: int
    tile_cols: int
    vector_size: int = 1
    matrix_layout: MatrixLayout = MatrixLayout.ROW_MAJOR
    swizzle: SwizzleMode | Swizzle = SwizzleMode.NONE


def _positive(value: Any, name: str) -> int:
    if (number := integer(value, name)) < 1:
        raise ArgumentError(f"{name} must be at least 1, not {value}")
    return number


@dataclass(frozen=True, eq=False)
class StridedTile:
    """A tile of consecutive rows, or columns, that lie `stride` vectors apart in a container.

    The container's last dimension is one stage, and the tile lies at the same place in each.
    `start`, `end` and `stride` count vectors of `vector_size` elements.
    """

    container: Any = field(repr=False)
    start: int
    end: int
    stride: int
    swizzle: Swizzle
    layout: MatrixLayout
    vector_size: int
    is_mutable: bool
    _stages: Container = field(repr=False)

    @classmethod
    def new_strided(
        cls,
        container: Any,
        start: int,
        end: int,
        stride: int,
        swizzle: Swizzle | SwizzleMode,
        layout: MatrixLayout,
        vector_size: int = 1,
    ) -> Self:
        """A read-only tile. The container is an array, or a tensor or view in HBM or DM."""
        swizzle = swizzle.swizzle if isinstance(swizzle, SwizzleMode) else swizzle
        if not isinstance(swizzle, Swizzle) or not isinstance(layout, MatrixLayout):
            raise ArgumentError(
                f"a tile takes a Swizzle and a MatrixLayout, not {swizzle}, {layout}"
            )
        start, end, stride = map(integer, (start, end, stride), ("start", "end", "stride"))
        size, stages = _positive(vector_size, "vector_size"), Container(container)
        return cls(container, start, end, stride, swizzle, layout, size, False, stages)

    @classmethod
    def new_strided_mut(
        cls,
        container: Any,
        start: int,
        end: int,
        stride: int,
        swizzle: Swizzle | SwizzleMode,
        layout: MatrixLayout,
        vector_size: int = 1,
    ) -> Self:
        return cls.new_strided(container, start, end, stride, swizzle, layout, vector_size)._mut()

    @classmethod
    def new_contiguous(cls, container: Any, start: int, config: StageMemoryConfig) -> Self:
        """A read-only tile with no gaps between its rows or columns."""
        if not isinstance(config, StageMemoryConfig):
            raise ArgumentError(f"config must be a StageMemoryConfig, not {config!r}")
        rows, cols, size = map(_positive, config[:3], config._fields)
        lines, length = (
            (rows, cols) if config.matrix_layout is MatrixLayout.ROW_MAJOR else (cols, rows)
        )
        if length % size:
            raise ArgumentError(f"vectors of {size} do not divide the tile's {length} elements")
        end = integer(start, "start") + lines * length // size
        return cls.new_strided(
            container, start, end, length // size, config.swizzle, config.matrix_layout, size
        )

    @classmethod
    def new_contiguous_mut(cls, container: Any, start: int, config: StageMemoryConfig) -> Self:
        return cls.new_contiguous(container, start, config)._mut()

    def _mut(self) -> Self:
        self._stages.memory.check_writable("the container of a mutable tile")
        return replace(self, is_mutable=True)

    def __post_init__(self) -> None:
        vectors = self._stages.cells // self.vector_size
        if not 0 <= self.stride < 2**32:
            raise OutOfBoundsError(f"a tile's stride must be 0 to 2**32 - 1, not {self.stride}")
        if not 0 <= self.start <= self.end <= vectors:
            raise OutOfBoundsError(
                f"a tile from vector {self.start} to {self.end}, with stride {self.stride}, leaves "
                f"its container, which holds {vectors} vectors of {self.vector_size}"
            )
        atom, nbytes = 1 << self.swizzle.base, self._vector_bytes
        if self.swizzle.bits and atom % nbytes:
            raise HardwareRuleError(
                f"the swizzle keeps only {atom} bytes together, so it would tear vectors of "
                f"{nbytes}; vector_size={max(1, atom * self.vector_size // nbytes)} would do"
            )

    @property
    def _vector_bytes(self) -> int:
        return self.vector_size * self._stages.memory.dtype.itemsize

    def unvectorized_stride(self) -> int:
        """The stride in elements."""
        return self.stride * self.vector_size

    def stage_offset(self, relative_offset: Any) -> Any:
        """Where in the stage the tile's vector lies that is so many past its start."""
        return self.swizzle.apply(self.start + widened(relative_offset), self._vector_bytes)

    def _relative_offset(self, coor_strided: Any, coor_contiguous: Any) -> Any:
        return coor_strided * self.stride + coor_contiguous

    def to_read_only(self) -> Self:
        return replace(self, is_mutable=False)

    def with_vector_size(self, vector_size: int) -> Self:
        """The same elements, in vectors of another size."""
        size = _positive(vector_size, "vector_size")
        cells = {
            name: getattr(self, name) * self.vector_size for name in ("start", "end", "stride")
        }
        for name, count in cells.items():
            if count % size:
                raise ArgumentError(
                    f"the tile's {name} is {count} elements, which vectors of {size} do not "
                    f"divide; {math.gcd(size, *cells.values())} would"
                )
        return replace(self, vector_size=size, **{name: n // size for name, n in cells.items()})

    def _check_mutable(self, operation: str) -> None:
        if not self.is_mutable:
            raise ReadOnlyError(
                f"{operation} needs a mutable tile; make it with new_strided_mut or "
                "new_contiguous_mut"
            )

    def _slice(self, mutable: bool) -> Any:
        if self.swizzle.bits:
            raise HardwareRuleError(
                "the vectors of a swizzled tile are not in order, so it has no slice; "
                "use get_vector or read"
            )
        return self._stages.slice(self.start, self.end, self.vector_size, mutable)

    def as_slice(self) -> Any:
        """The vectors from `start` to `end`, in place and read-only: [..., vector, element]."""
        return self._slice(mutable=False)

    def as_slice_mut(self) -> Any:
        self._check_mutable("as_slice_mut")
        return self._slice(mutable=True)

    def get_vector(self, coor_strided: Any, coor_contiguous: Any) -> Any:
        """A copy of one vector from each stage. Arrays of coordinates add their dimensions."""
        along = [
            coordinates.integers(x, "a tile's coordinates") for x in (coor_strided, coor_contiguous)
        ]
        lines, steps = coordinates.together(along, "a tile's coordinates")
        relative = np.asarray(self._relative_offset(lines, steps))
        if (bad := (lines < 0) | (steps < 0) | (relative >= self.end - self.start)).any():
            raise OutOfBoundsError(
                f"vector ({lines[bad][0]}, {steps[bad][0]}) lies outside the tile, which has "
                f"{self.end - self.start} vectors and stride {self.stride}"
            )
        return self._stages.gather(np.asarray(self.stage_offset(relative)), self.vector_size)

    def _matrix(self, rows: int, cols: int, writing: bool) -> Matrix:
        is_transposed = self.layout is MatrixLayout.COL_MAJOR
        lines, length = (cols, rows) if is_transposed else (rows, cols)
        size, pitch = self.vector_size, self.unvectorized_stride()
        if (lines - 1) * pitch + length > (self.end - self.start) * size:
            raise OutOfBoundsError(
                f"a {rows} x {cols} matrix leaves the tile, which has "
                f"{(self.end - self.start) * size} elements and a stride of {pitch}"
            )
        if writing and lines > 1 and length > pitch:
            raise OutOfBoundsError(
                f"a {rows} x {cols} matrix would overlap itself at a stride of {pitch} elements"
            )
        return Matrix(self.start * size, lines, length, pitch, self.swizzle, is_transposed)

    def read(self, rows: int, cols: int, *, out: Any = None) -> Any:
        """A copy of the tile in each stage, unswizzled: [..., rows, cols] in either layout."""
        matrix = self._matrix(_positive(rows, "rows"), _positive(cols, "cols"), writing=False)
        return self._stages.read(matrix, out)

    def write(self, values: Any) -> None:
        """Writes [..., rows, cols] values, cast to the container's type, in each stage."""
        self._check_mutable("write")
        source = values_for(self._stages.memory, values, "values", casts=True)
        if len(source.shape) < 2:
            raise ArgumentError(f"values must have shape [..., rows, cols], not {source.shape}")
        rows, cols = map(_positive, source.shape[-2:], ("rows", "cols"))
        self._stages.write(self._matrix(rows, cols, writing=True), source)
