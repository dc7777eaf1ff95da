"""`StridedTile`: a matrix inside a stage, perhaps swizzled."""

import enum
import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from accel_emu.errors import (
    ArgumentError,
    HardwareRuleError,
    KernelError,
    OutOfBoundsError,
    ReadOnlyError,
)
from accel_emu.layout.swizzle import Swizzle, SwizzleMode
from accel_emu.layout.traced import is_traced, refuse_where, widened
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


def offset(value: Any, name: str) -> Any:
    return widened(value) if is_traced(value) else integer(value, name)


def _positive(value: Any, name: str) -> int:
    if (number := integer(value, name)) < 1:
        raise ArgumentError(f"{name} must be at least 1, not {value}")
    return number


@dataclass(frozen=True, eq=False)
class StridedTile:
    """A tile of consecutive rows, or columns, that lie `stride` vectors apart in a container.

    The container's last dimension is one stage, and the tile lies at the same place in each.
    `start`, `end` and `stride` count vectors of `vector_size` elements. In a kernel `container`
    is a slice of such vectors, which `stage_offset` indexes.
    """

    container: Any = field(repr=False)
    start: int
    end: int
    stride: int
    swizzle: Swizzle
    layout: MatrixLayout
    vector_size: int
    is_mutable: bool
    _stages: Any = field(repr=False)  # a `Container`, or in a kernel a `cube.tiles.Stage`
    run_time_fields = ("container", "start", "end", "stride", "_stages")

    @classmethod
    def new_strided(
        cls,
        container: Any,
        start: int,
        end: int,
        stride: int,
        swizzle: Swizzle | SwizzleMode,
        layout: MatrixLayout,
        vector_size: int | None = None,
    ) -> Self:
        """A read-only tile of an array, a tensor or view in HBM or DM, or a kernel's slice.

        `vector_size` is the slice's own by default, and otherwise 1.
        """
        swizzle = swizzle.swizzle if isinstance(swizzle, SwizzleMode) else swizzle
        if not isinstance(swizzle, Swizzle) or not isinstance(layout, MatrixLayout):
            raise ArgumentError(
                f"a tile takes a Swizzle and a MatrixLayout, not {swizzle}, {layout}"
            )
        start, end, stride = map(offset, (start, end, stride), ("start", "end", "stride"))
        if is_traced(container):
            stages, own_size = container.as_stages(), container.vector_size()
            if swizzle.bits:
                stages.check_swizzle(swizzle)
        else:
            stages, own_size = Container(container), 1
        size = _positive(own_size if vector_size is None else vector_size, "vector_size")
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
        vector_size: int | None = None,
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
        end = offset(start, "start") + lines * length // size
        return cls.new_strided(
            container, start, end, length // size, config.swizzle, config.matrix_layout, size
        )

    @classmethod
    def new_contiguous_mut(cls, container: Any, start: int, config: StageMemoryConfig) -> Self:
        return cls.new_contiguous(container, start, config)._mut()

    def _mut(self) -> Self:
        self._stages.check_writable("the container of a mutable tile")
        return replace(self, is_mutable=True)

    def __post_init__(self) -> None:
        vectors = self._stages.cells // self.vector_size
        refuse_where(
            (self.stride < 0) | (self.stride >= 2**32),
            lambda stride: OutOfBoundsError(
                f"a tile's stride must be 0 to 2**32 - 1, not {stride}"
            ),
            self.stride,
        )
        refuse_where(
            (self.start < 0) | (self.start > self.end) | (self.end > vectors),
            lambda start, end, stride, vectors: OutOfBoundsError(
                f"a tile from vector {start} to {end}, with stride {stride}, leaves "
                f"its container, which holds {vectors} vectors of {self.vector_size}"
            ),
            self.start,
            self.end,
            self.stride,
            vectors,
        )
        if is_traced(self._stages):
            object.__setattr__(
                self, "container", self._stages.vectors(self.vector_size, self.is_mutable)
            )
        atom, nbytes = 1 << self.swizzle.base, self._vector_bytes
        if self.swizzle.bits and atom % nbytes:
            raise HardwareRuleError(
                f"the swizzle keeps only {atom} bytes together, so it would tear vectors of "
                f"{nbytes}; vector_size={max(1, atom * self.vector_size // nbytes)} would do"
            )

    @property
    def _vector_bytes(self) -> int:
        return int(self.vector_size * self._stages.dtype.itemsize)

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
            refuse_where(
                count % size != 0,
                lambda count, *all, name=name: ArgumentError(
                    f"the tile's {name} is {count} elements, which vectors of {size} do not "
                    f"divide; {math.gcd(size, *all)} would"
                ),
                count,
                *cells.values(),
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
        given, name = (coor_strided, coor_contiguous), "a tile's coordinates"
        if is_traced(self._stages):
            lines, steps = (offset(each, name) for each in given)
        else:
            lines, steps = coordinates.together(
                [coordinates.integers(x, name) for x in given], name
            )
        relative, count = self._relative_offset(lines, steps), self.end - self.start
        refuse_where(
            (lines < 0) | (steps < 0) | (relative >= count),
            lambda line, step, count, stride: OutOfBoundsError(
                f"vector ({line}, {step}) lies outside the tile, which has {count} vectors and "
                f"stride {stride}"
            ),
            lines,
            steps,
            count,
            self.stride,
        )
        return self._stages.gather(self.stage_offset(relative), self.vector_size)

    def _check_outside_kernel(self) -> None:
        if is_traced(self._stages):
            raise KernelError(
                "in a kernel, read a tile with get_vector or cmma.load, and write it as "
                "tile.container[tile.stage_offset(offset)] = vector"
            )

    def _matrix(self, rows: int, cols: int, writing: bool) -> Matrix:
        self._check_outside_kernel()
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
        self._check_outside_kernel()
        source = values_for(self._stages.memory, values, "values", casts=True)
        if len(source.shape) < 2:
            raise ArgumentError(f"values must have shape [..., rows, cols], not {source.shape}")
        rows, cols = map(_positive, source.shape[-2:], ("rows", "cols"))
        self._stages.write(self._matrix(rows, cols, writing=True), source)
