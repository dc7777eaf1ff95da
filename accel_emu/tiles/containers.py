"""Moves matrices and vectors in and out of the stages that hold strided tiles."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from accel_emu.backend.base import Backend, Repeats
from accel_emu.errors import ArgumentError, OutOfBoundsError
from accel_emu.layout.dtypes import Array, DType
from accel_emu.layout.nest import Loop, Nest
from accel_emu.layout.swizzle import Swizzle
from accel_emu.layout.traversal import RowAxis, Start, Traversal, box_table
from accel_emu.tiles import mover, operands
from accel_emu.tiles.mover import Boxes
from accel_emu.tiles.strided import Stored, Strided, dense_layout

# A matrix that needs transposing or reordering passes through a buffer of this size at most.
_BUFFER_BYTES = 1 << 23
_LONG_ROW = 256  # bytes


class Matrix(NamedTuple):
    """Where a tile's rows, or if transposed its columns, lie in a stage, in elements."""

    start: int
    lines: int
    length: int
    pitch: int
    swizzle: Swizzle
    is_transposed: bool


@lru_cache(maxsize=16)
def _one_box(backend: Backend) -> Boxes:
    return Boxes(backend, box_table(0, np.zeros(1), [Start(0, 2**40, 0)]))


def _halves(matrix: Matrix, values: Strided) -> Iterator[tuple[Matrix, Strided]]:
    axis, shape, middle = -1 if matrix.is_transposed else -2, list(values.shape), matrix.lines // 2
    for first, count in ((0, middle), (middle, matrix.lines - middle)):
        shape[axis] = count
        half = matrix._replace(start=matrix.start + first * matrix.pitch, lines=count)
        yield half, values.rearranged(shape, values.strides, first * values.strides[axis])


class Container:
    """Stages of `cells` elements each, in an array or a device tensor, under leading dimensions."""

    def __init__(self, data: Any) -> None:
        self._data = data
        self.memory = memory = operands.in_place(data, "a tile's container")
        if isinstance(memory, Stored):
            # A chip's or a slice's elements are one stage.
            self.leading, self.cells = memory.live.shape, math.prod(memory.shape)
            self._strides = dense_layout(self.leading, memory.pitch)[0]
            is_stage = memory.footprint.is_dense
        else:
            self.leading, self._strides = memory.shape[:-1], memory.strides[:-1]
            is_stage = bool(memory.shape) and memory.strides[-1] == memory.dtype.itemsize
            self.cells = memory.shape[-1] if memory.shape else 0
        if not is_stage and self.cells != 1 and 0 not in self.leading:
            raise ArgumentError(
                "the elements of a stage, the last dimension of a tile's container, must follow "
                f"each other, but it has shape {memory.shape} and strides {memory.strides}"
            )

    @property
    def dtype(self) -> DType:
        return self.memory.dtype

    def check_writable(self, role: str) -> None:
        self.memory.check_writable(role)

    def _groups(self, other: Strided) -> Iterator[tuple[int, Loop, int]]:
        """Runs of live stages: the offset in `other`, a loop through both, and the offset here."""
        leading = zip(self.leading, other.strides, self._strides, strict=False)
        if isinstance(self.memory, Stored) and not self.memory.held.all():
            # The padding's stages are skipped, and those of other ranks.
            for index in np.ndindex(self.leading[:-1]):
                loop = Loop(0, (other.strides[len(index)], self.memory.pitch))
                for first, count in mover.runs(self.memory.held[index]):
                    there, here = (
                        int(np.dot((*index, first), s[: len(index) + 1]))
                        for s in (other.strides, self._strides)
                    )
                    yield there, loop._replace(extent=count), here
        elif 0 not in self.leading:
            loops = (
                Nest((0, 0), tuple(Loop(n, (there, here)) for n, there, here in leading))
                .merged()
                .loops
            )
            *outer, longest = sorted(loops, key=lambda loop: loop.extent) or [Loop(1, (0, 0))]
            for index in np.ndindex(*(loop.extent for loop in outer)):
                there, here = (
                    sum(i * loop.strides[c] for i, loop in zip(index, outer, strict=True))
                    for c in (0, 1)
                )
                yield there, longest, here

    def _check_reach(self, last: int) -> None:
        if last >= self.cells:
            raise OutOfBoundsError(
                f"the swizzle takes the tile to element {last}, but its container has {self.cells}"
            )

    def _walk(self, matrix: Matrix) -> Traversal:
        size, (start, lines, length, pitch, swizzle, _) = self.memory.dtype.itemsize, matrix
        if excess := self.cells * size % swizzle.span // size:
            # Only the last, partial span can be swizzled out of the container.
            tail = np.arange(max(start, self.cells - excess), self.cells) - start
            within = tail - np.minimum(tail // max(pitch, 1), lines - 1) * pitch
            self._check_reach(
                int(swizzle.apply(start + tail[within < length], size).max(initial=0))
            )
        if pitch == length:  # fewer, longer rows cost less
            joined = math.gcd(lines, 1 << max(0, (_LONG_ROW // (length * size)).bit_length() - 1))
            lines, length, pitch = lines // joined, length * joined, pitch * joined
        axis, row = RowAxis(lines, length * size, 1, lines), length * size
        return Traversal((axis,), lines, row, row, size, pitch * size, swizzle, start * size)

    def _transfer(self, matrix: Matrix, values: Strided, reading: bool) -> None:
        self._use()
        if (memory := self.memory).has_holes:
            move = mover.prepare(memory.backend, self._walk(matrix), reading)[0]
            box = _one_box(memory.backend)
            # An array has no holes, so only the stages' offsets matter.
            for _, (count, (_, stride)), here in self._groups(values):
                mover.follow_holes(move, box, values, memory, Repeats(count, 0, stride), (0, here))
        self._move(matrix, values, reading)

    def _move(self, matrix: Matrix, values: Strided, reading: bool) -> None:
        """`values` is [..., rows, cols]."""
        order = slice(None, -3, -1) if matrix.is_transposed else slice(-2, None)
        lines = values.rearranged(values.shape[order], values.strides[order])
        walk = self._walk(matrix)
        nbytes = walk.rows * walk.row_bytes
        if nbytes > _BUFFER_BYTES and matrix.lines > 1 and not lines.footprint.is_dense:
            for half in _halves(matrix, values):
                self._move(*half, reading)
            return
        for there, (count, (step, stride)), here in self._groups(values):
            if lines.footprint.is_dense:
                self._run(walk, reading, values, Repeats(count, step, stride), (there, here))
                continue
            most = max(1, _BUFFER_BYTES // nbytes)
            for first in range(0, count, most):
                shape = (min(most, count - first), *lines.shape)
                part = lines.rearranged(shape, (step, *lines.strides), there + first * step)
                if reading:
                    dense = operands.allocate(part.backend, part.dtype, shape)
                else:
                    dense = operands.dense_copy(part)
                repeats, offsets = Repeats(shape[0], nbytes, stride), (0, here + first * stride)
                self._run(walk, reading, dense, repeats, offsets)
                if reading:
                    operands.copy(part, dense)

    def _run(
        self,
        walk: Traversal,
        reading: bool,
        values: Strided,
        repeats: Repeats,
        offsets: tuple[int, int],
    ) -> None:
        """The values are the box kernel's tensor, so a read is a store."""
        backend, (times, *steps) = self.memory.backend, repeats
        nbytes = walk.rows * walk.row_bytes
        if steps == [nbytes, walk.rows * walk.pitch] and steps[1] % walk.swizzle.period == 0:
            # Each tile goes on where the last one ends, so they are one tall tile.
            rows, repeats = walk.rows * times, Repeats()
            walk = walk._replace(rows=rows, axes=(RowAxis(rows, walk.row_bytes, 1, rows),))
        prepared = mover.prepare(backend, walk, reading)
        mover.launch(prepared, _one_box(backend), values, self.memory, repeats, offsets)

    def _use(self) -> None:
        if ref := self.memory.ref:
            ref.storage.machine.use(ref.storage.lease)

    def _result(self, shape: tuple[int, ...]) -> tuple[Strided, Any]:
        memory = self.memory
        has_padding = isinstance(memory, Stored) and not memory.live.all()
        return operands.result(memory.backend, memory.dtype, self.leading + shape, has_padding)

    def read(self, matrix: Matrix, out: Any) -> Any:
        shape = (matrix.lines, matrix.length)[:: -1 if matrix.is_transposed else 1]
        if out is None:
            values, out = self._result(shape)
        else:
            values = operands.output(out, self.memory, self.leading + shape)
        self._transfer(matrix, values, reading=True)
        return self._shared(values, out)

    def _shared(self, values: Strided, out: Any) -> Any:
        if isinstance(self.memory, Stored):
            self.memory.share(values, "a tile's read")
        return out

    def write(self, matrix: Matrix, values: Strided) -> None:
        spread = operands.broadcast(values, self.leading + values.shape[-2:], "values")
        self._transfer(matrix, spread, reading=False)

    def gather(self, vectors: Array, vector_size: int) -> Any:
        """The numbered vectors of every stage: [..., *vectors.shape, element]."""
        vectors = np.asarray(vectors)
        self._check_reach((int(vectors.max(initial=-1)) + 1) * vector_size - 1)
        memory, count = self.memory, vectors.size
        size, (values, out) = memory.dtype.itemsize, self._result((*vectors.shape, vector_size))
        row = vector_size * size
        # Each vector is a box of one row, stored to its own row of the result.
        walk = Traversal((RowAxis(count, row, 1, 1),), 1, row, row, size, row, Swizzle.none())
        table = box_table(vectors.ravel() * row, np.zeros(count), [Start(np.arange(count), 1, 0)])
        prepared, boxes = mover.prepare(memory.backend, walk, True), Boxes(memory.backend, table)
        self._use()
        parts = [
            (Repeats(n, *steps), (there, here)) for there, (n, steps), here in self._groups(values)
        ]
        mover.run(prepared, boxes, values, memory, parts)
        return self._shared(values, out)

    def slice(self, start: int, end: int, vector_size: int, mutable: bool) -> Any:
        """Part of every stage, in place. A device tensor gives a view of its flat elements."""
        first, length = start * vector_size, (end - start) * vector_size
        if self.memory.ref:
            view = self._data if mutable else self._data.view()
            view = view if hasattr(view, "tile") else view.view_mut()
            return view.tile(first, length=length)
        part = self.memory.owner[..., first : first + length]
        part = part.reshape(*self.leading, end - start, vector_size)
        if not mutable and isinstance(part, np.ndarray):
            part.flags.writeable = False
        return part
