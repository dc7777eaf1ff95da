"""`TensorWriter`: writes the lines of output tiles to a matrix, and drops what overhangs it."""

from typing import Any, NamedTuple, Self

import numpy as np

from accel_emu.backend.base import Repeats
from accel_emu.errors import ArgumentError, OutOfBoundsError
from accel_emu.layout.swizzle import Swizzle
from accel_emu.layout.traced import is_traced, refuse_where
from accel_emu.layout.traversal import RowAxis, Start, Traversal, box_table
from accel_emu.machine.machine import integer
from accel_emu.machine.shape import HBM
from accel_emu.tiles import coordinates, mover, operands
from accel_emu.tiles.mover import Boxes
from accel_emu.tiles.strided import Stored, Strided
from accel_emu.tiles.strided_tile import offset


class WriterConfig(NamedTuple):
    """The size of a tile, in elements."""

    tile_rows: int
    tile_cols: int


class TensorWriter:
    """A place in the last two dimensions of a tensor: x is the row and y the column.

    Strides and `batch_offset` count elements. The offsets may be changed between writes.
    """

    run_time_fields = ("x_offset", "y_offset", "batch_offset")

    def __init__(self, tensor: Any, x_offset: Any, y_offset: Any, batch_offset: Any = 0) -> None:
        # A `Strided`, or in a kernel a `cube.tiles.Matrices`.
        self._memory: Any = tensor.as_matrices() if is_traced(tensor) else _matrices(tensor)
        self._tensor = tensor
        self.x_offset, self.y_offset, self.batch_offset = x_offset, y_offset, batch_offset
        self._check_offsets()

    @classmethod
    def new(cls, tensor: Any, x_offset: Any, y_offset: Any, batch_offset: Any = 0) -> Self:
        """`tensor` is an array, an HBM tensor or mutable view, or a kernel's, of rank 2 or more."""
        return cls(tensor, x_offset, y_offset, batch_offset)

    @property
    def tensor(self) -> Any:
        return self._tensor

    @property
    def shape_x(self) -> Any:
        return self._memory.shape[-2]

    @property
    def shape_y(self) -> Any:
        return self._memory.shape[-1]

    @property
    def stride_x(self) -> Any:
        return self._memory.steps[-2]

    @property
    def stride_y(self) -> Any:
        return self._memory.steps[-1]

    def _check_offsets(self) -> None:
        for name in ("x_offset", "y_offset", "batch_offset"):
            setattr(self, name, offset(getattr(self, name), name))
        for name in ("x_offset", "y_offset"):
            refuse_where(
                ((value := getattr(self, name)) < 0) | (value >= 2**32),
                lambda n, name=name: OutOfBoundsError(f"{name} must be 0 to 2**32 - 1, not {n}"),
                value,
            )
        if not is_traced(self._memory):
            self._check_batch()

    def _check_batch(self) -> None:
        memory, rest = self._memory, self.batch_offset
        batches = list(zip(memory.steps, memory.shape[:-2], strict=False))
        # Counted from the lowest address, the batches' strides are digits.
        rest -= sum((n - 1) * stride for stride, n in batches if stride < 0)
        for stride, n in sorted(((abs(s), n) for s, n in batches if n > 1 and s), reverse=True):
            rest -= min(max(rest // stride, 0), n - 1) * stride
        if rest or 0 in memory.shape[:-2]:
            raise OutOfBoundsError(
                f"batch_offset {self.batch_offset} is not the start of a matrix; the batch "
                f"dimensions have sizes {memory.shape[:-2]} and strides {[s for s, _ in batches]}"
            )

    def _line(
        self, tile_x: Any, tile_y: Any, unit_id: Any, length: int, config: WriterConfig
    ) -> tuple[Any, Any]:
        """The row and the column at which a line starts. For arrays and for traced values."""
        rows, cols = map(integer, config, config._fields)
        if min(rows, cols) < 1 or max(rows, cols) >= 2**31:
            raise ArgumentError(f"{config} needs sizes from 1 to 2**31 - 1")
        row, column = divmod(unit_id, cols)
        refuse_where(
            (tile_x < 0) | (tile_y < 0) | (row < 0) | (row >= rows) | (column + length > cols),
            lambda unit_id, x, y: OutOfBoundsError(
                f"a line of {length} at unit_id {unit_id} of tile ({x}, {y}) must lie within one "
                f"row of a {rows} x {cols} tile, and tiles count from 0"
            ),
            unit_id,
            tile_x,
            tile_y,
        )
        return tile_x * rows + row + self.x_offset, tile_y * cols + column + self.y_offset

    def write_coalesced(
        self, tile_x: Any, tile_y: Any, unit_id: Any, value: Any, config: WriterConfig
    ) -> None:
        """Writes a line that starts `unit_id` elements into a row-major tile, with a cast.

        The first three may be arrays; `value` is then [..., line], and a later line wins. For an
        HBM tensor, a further leading dimension gives each chip its own values.
        """
        if not isinstance(config, WriterConfig):
            raise ArgumentError(f"config must be a WriterConfig, not {config!r}")
        self._check_offsets()
        memory = self._memory
        if is_traced(memory):
            tile_x, tile_y, unit_id = (offset(x, "a place") for x in (tile_x, tile_y, unit_id))
            length = value.vector_size() if is_traced(value) else 1
            memory.write_line(
                self.batch_offset, *self._line(tile_x, tile_y, unit_id, length, config), value
            )
            return
        values = operands.values_for(memory, value, "value", casts=True)
        name, length = "tile_x, tile_y and unit_id", values.shape[-1] if values.shape else 1
        places = coordinates.together(
            [coordinates.integers(each, name) for each in (tile_x, tile_y, unit_id)], name
        )
        chips = memory.live if isinstance(memory, Stored) else np.ones(1, bool)
        if not memory.ref:
            operands.broadcast(values, (*places[0].shape, length), "value")
        values = operands.broadcast(values, (len(chips), *places[0].shape, length), "value")
        tile_x, tile_y, unit_id = (place.ravel() for place in places)
        # They are clipped so that no byte offset wraps.
        x, y = (
            each.clip(max=2**40) for each in self._line(tile_x, tile_y, unit_id, length, config)
        )
        if not x.size * length * self.shape_x * self.shape_y:
            return
        values = operands.as_dense(values)

        size, (across, along) = memory.dtype.itemsize, memory.strides[-2:]
        rows, none = RowAxis(memory.shape[-2], across, 1, 1), Swizzle.none()
        if along == size:
            line = length * size
            walk = Traversal((rows,), 1, line, memory.shape[-1] * size, size, line, none)
            column, starts = y * size, [Start(x, 1, x)]
        else:  # each element of a line is a row of its own
            columns = RowAxis(memory.shape[-1], along, 1, length)
            walk = Traversal((rows, columns), length, size, size, size, size, none)
            column, starts = np.zeros_like(y), [Start(x, 1, x), Start(y, length, y)]
        table = box_table(np.arange(x.size) * length * size, column, starts)
        boxes = Boxes(memory.backend, table, (np.stack([x, y], 1), (1, length)))
        prepared = mover.prepare(memory.backend, walk, True)
        pitch, stride = memory.pitch if isinstance(memory, Stored) else 0, values.strides[0]
        parts = [
            (
                Repeats(count, pitch, stride),
                (chip * pitch + self.batch_offset * size, chip * stride),
            )
            for chip, count in mover.runs(memory.held if isinstance(memory, Stored) else chips)
        ]
        mover.run(prepared, boxes, memory, values, parts)
        live = int(chips.sum())
        mover.record("write_coalesced", prepared[0], live * x.size, live, memory.ref)


def _matrices(tensor: Any) -> Strided:
    memory = operands.in_place(tensor, "a writer's tensor")
    if len(memory.shape) < 2 or (memory.ref and memory.ref.shape.memory is not HBM):
        raise ArgumentError(
            "a writer takes an array or an HBM tensor of at least two dimensions, "
            f"not a {type(tensor).__name__} of shape {memory.shape}"
        )
    memory.check_writable("a writer's tensor")
    return memory
