"""`TensorWriter`: writes the lines of output tiles to a matrix, and drops what overhangs it."""

from typing import Any, NamedTuple, Self

import numpy as np

from accel_emu.backend.base import Repeats
from accel_emu.errors import ArgumentError, OutOfBoundsError
from accel_emu.layout.dtypes import Array
from accel_emu.layout.swizzle import Swizzle
from accel_emu.layout.traversal import RowAxis, Start, Traversal, box_table
from accel_emu.machine.machine import integer
from accel_emu.machine.shape import HBM
from accel_emu.tiles import coordinates, mover, operands
from accel_emu.tiles.mover import Boxes
from accel_emu.tiles.strided import Stored, Strided


class WriterConfig(NamedTuple):
    """The size of a tile, in elements."""

    tile_rows: int
    tile_cols: int


class TensorWriter:
    """A place in the last two dimensions of a tensor: x is the row and y the column.

    Strides and `batch_offset` count elements. The offsets may be changed between writes.
    """

    def __init__(self, tensor: Any, x_offset: int, y_offset: int, batch_offset: int = 0) -> None:
        self._tensor, self._memory = tensor, _matrices(tensor)
        self.x_offset, self.y_offset, self.batch_offset = x_offset, y_offset, batch_offset
        self._check_offsets()

    @classmethod
    def new(cls, tensor: Any, x_offset: int, y_offset: int, batch_offset: int = 0) -> Self:
        """`tensor` is an array, or an HBM tensor or mutable view, of rank 2 or more."""
        return cls(tensor, x_offset, y_offset, batch_offset)

    @property
    def tensor(self) -> Any:
        return self._tensor

    @property
    def shape_x(self) -> int:
        return self._memory.shape[-2]

    @property
    def shape_y(self) -> int:
        return self._memory.shape[-1]

    @property
    def stride_x(self) -> int:
        return self._memory.strides[-2] // self._memory.dtype.itemsize

    @property
    def stride_y(self) -> int:
        return self._memory.strides[-1] // self._memory.dtype.itemsize

    def _position(
        self, tile_x: Any, tile_y: Any, unit_id: Any, config: WriterConfig
    ) -> tuple[Any, Any]:
        """The row and the column at which a unit's line starts. Also for traced values."""
        row, column = divmod(unit_id, config.tile_cols)
        x = tile_x * config.tile_rows + row + self.x_offset
        return x, tile_y * config.tile_cols + column + self.y_offset

    def _check_offsets(self) -> None:
        for name in ("x_offset", "y_offset", "batch_offset"):
            setattr(self, name, integer(getattr(self, name), name))
        for name in ("x_offset", "y_offset"):
            if not 0 <= getattr(self, name) < 2**32:
                raise OutOfBoundsError(f"{name} must be 0 to 2**32 - 1, not {getattr(self, name)}")
        memory, rest = self._memory, self.batch_offset
        size = memory.dtype.itemsize
        batches = [(s // size, n) for s, n in zip(memory.strides, memory.shape[:-2], strict=False)]
        # Counted from the lowest address, the batches' strides are digits.
        rest -= sum((n - 1) * stride for stride, n in batches if stride < 0)
        for stride, n in sorted(((abs(s), n) for s, n in batches if n > 1 and s), reverse=True):
            rest -= min(max(rest // stride, 0), n - 1) * stride
        if rest or 0 in memory.shape[:-2]:
            raise OutOfBoundsError(
                f"batch_offset {self.batch_offset} is not the start of a matrix; the batch "
                f"dimensions have sizes {memory.shape[:-2]} and strides {[s for s, _ in batches]}"
            )

    def _lines(
        self, places: tuple[Array, ...], length: int, config: WriterConfig
    ) -> tuple[Array, Array]:
        tile_x, tile_y, unit_id = (place.ravel() for place in places)
        rows, cols = map(integer, config, config._fields)
        if min(rows, cols) < 1 or max(rows, cols) >= 2**31:
            raise ArgumentError(f"{config} needs sizes from 1 to 2**31 - 1")
        bad = (np.minimum(tile_x, tile_y) < 0) | (unit_id < 0) | (unit_id >= rows * cols)
        if (bad := bad | (unit_id % cols + length > cols)).any():
            at = bad.argmax()
            raise OutOfBoundsError(
                f"a line of {length} at unit_id {unit_id[at]} of tile ({tile_x[at]}, {tile_y[at]}) "
                f"must lie within one row of a {rows} x {cols} tile, and tiles count from 0"
            )
        x, y = self._position(tile_x, tile_y, unit_id, WriterConfig(rows, cols))
        return x.clip(max=2**40), y.clip(max=2**40)  # so that no byte offset wraps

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
        values = operands.values_for(memory, value, "value", casts=True)
        name, length = "tile_x, tile_y and unit_id", values.shape[-1] if values.shape else 1
        places = coordinates.together(
            [coordinates.integers(each, name) for each in (tile_x, tile_y, unit_id)], name
        )
        chips = memory.live if isinstance(memory, Stored) else np.ones(1, bool)
        if not memory.ref:
            operands.broadcast(values, (*places[0].shape, length), "value")
        values = operands.broadcast(values, (len(chips), *places[0].shape, length), "value")
        x, y = self._lines(places, length, config)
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
            for chip, count in mover.runs(chips)
        ]
        mover.run(prepared, boxes, memory, values, parts)
        mover.record(
            memory, "write_coalesced", "boxes -> HBM", int(chips.sum()) * x.size * length * size
        )


def _matrices(tensor: Any) -> Strided:
    memory = operands.in_place(tensor, "a writer's tensor")
    if len(memory.shape) < 2 or (memory.ref and memory.ref.shape.memory is not HBM):
        raise ArgumentError(
            "a writer takes an array or an HBM tensor of at least two dimensions, "
            f"not a {type(tensor).__name__} of shape {memory.shape}"
        )
    memory.check_writable("a writer's tensor")
    return memory
