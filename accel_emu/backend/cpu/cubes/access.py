"""A plane's reads and writes, as plain vector accesses wherever its indices allow.

A mask of None means every lane. No lane outside the mask ever touches memory.
"""

from collections.abc import Sequence

from accel_emu.backend.cpu.cubes.lanes import (
    MASK,
    RUN_COUNTS,
    Held,
    Lanes,
    Runs,
    has_any,
    scalar_of,
    uniform,
)
from accel_emu.ir.builder import Value
from accel_emu.ir.cube_nodes import PLANE_DIM
from accel_emu.ir.nodes import I32, I64, U32, Type

_MOST_SPARSENESS = 4  # elements spanned for each one that is wanted


def _is_dense(offsets: Sequence[int], count: int) -> bool:
    """Whether lanes that each take `count` elements lie close together, but apart."""
    cells = {offset + n for offset in offsets for n in range(count)}
    span = max(cells) - min(cells) + 1
    return len(cells) == len(offsets) * count and span <= _MOST_SPARSENESS * len(cells)


class Access:
    """`count` consecutive elements for each lane, from an address."""

    def __init__(
        self, lanes: Lanes, base: Value, type: Type, count: int, index: Held, mask: Value | None
    ) -> None:
        self.lanes, self.b, self.base, self.index = lanes, lanes.b, base, index
        self.type, self.count, self.mask = type, count, mask

    def _runs(self, may_repeat: bool) -> list[tuple[Value, range, Sequence[int]]] | None:
        """The address, the lanes and the offsets of each run, if they are all simple."""
        if not isinstance(index := self.index, Runs):
            return None
        for count in RUN_COUNTS:
            width = PLANE_DIM // count
            parts = [index.offsets[n * width : (n + 1) * width] for n in range(count)]
            if count >= len(index.bases) and all(
                _is_dense(part, self.count) or (may_repeat and len(set(part)) == 1)
                for part in parts
            ):
                bases, offsets, _ = self.lanes.rebased(index, count)
                spans = [range(n * width, (n + 1) * width) for n in range(count)]
                return [
                    (self.address(base), span, offsets[span.start : span.stop])
                    for base, span in zip(bases, spans, strict=True)
                ]
        return None

    def address(self, index: Value) -> Value:
        return self.base + index.convert(I64) * self.type.nbytes

    def _window(self, span: range, offsets: Sequence[int]) -> tuple[list[int | None], Value | None]:
        """For each element of a run's window, `lane * count + n` of its owner; then its mask."""
        owners: list[int | None] = [None] * (1 << (max(offsets) + self.count - 1).bit_length())
        for lane, offset in zip(span, offsets, strict=True):
            owners[offset : offset + self.count] = range(lane * self.count, (lane + 1) * self.count)
        if self.mask is None:
            wanted = tuple(int(owner is not None) for owner in owners)
            return owners, None if all(wanted) else self.b.constant(
                MASK.vector(len(wanted)), wanted
            )
        picks = [PLANE_DIM if owner is None else owner // self.count for owner in owners]
        return owners, self.b.shuffle([self.mask, self.b.constant(MASK, 0)], picks)

    def _scalars(self, address: Value) -> list[Value]:
        return [self.b.load(self.type, address, n * self.type.nbytes) for n in range(self.count)]

    def _read_run(self, address: Value, span: range, offsets: Sequence[int]) -> list[Value]:
        b = self.b
        if any(offsets):
            owners, mask = self._window(span, offsets)
            window = b.load(self.type.vector(len(owners)), address, 0, mask=mask)
            return [b.shuffle([window], [at + n for at in offsets]) for n in range(self.count)]
        if self.mask is not None:
            spare = b.address(b.local(self.count * self.type.nbytes))
            address = has_any(b.shuffle([self.mask], span)).select(address, spare)
        return [value.splat(len(span)) for value in self._scalars(address)]

    def read(self) -> list[Held]:
        if (index := scalar_of(self.index)) is not None:
            return [uniform(value) for value in self._scalars(self.address(index))]
        if runs := self._runs(may_repeat=True):
            parts = zip(*(self._read_run(*run) for run in runs), strict=True)
            return [self.b.shuffle(values, range(PLANE_DIM)) for values in parts]
        indices = self.lanes.vector(self.index)
        return [self._gather(indices + n) for n in range(self.count)]

    def _gather(self, indices: Value) -> Value:
        b, size = self.b, self.type.nbytes
        if size >= 4:
            return b.load(self.type.vector(PLANE_DIM), self.base, indices, mask=self.mask)
        # CPUs gather only words. The base is aligned, so a word never leaves the element's page.
        shift = 2 // size
        words = b.load(U32.vector(PLANE_DIM), self.base, indices >> shift, mask=self.mask)
        within = (indices & (1 << shift) - 1).convert(U32) * (8 * size)
        return (words >> within).convert(self.type)

    def write(self, values: Sequence[Held]) -> None:
        b, lanes, size = self.b, self.lanes, self.type.nbytes
        if runs := self._runs(may_repeat=False):
            vectors = [lanes.vector(value) for value in values]
            for address, span, offsets in runs:
                owners, mask = self._window(span, offsets)
                places = (divmod(owner or 0, self.count) for owner in owners)
                window = b.shuffle(vectors, [n * PLANE_DIM + lane for lane, n in places])
                b.store(address, 0, window, mask=mask)
        elif size >= 4 and scalar_of(self.index) is None:
            indices = lanes.vector(self.index)
            for n, value in enumerate(values):
                b.store(self.base, indices + n, lanes.vector(value), mask=self.mask)
        else:
            mask = b.constant(MASK, 1) if self.mask is None else self.mask
            with lanes.each(mask, self.index, *values) as (_, index, *own):
                for n, value in enumerate(own):
                    b.store(self.address(index), n * size, value)


def interleaved(lanes: Lanes, index: Held, step: int) -> Held:
    """A local array holds each element for all 32 lanes, and then the next."""
    wide, width = lanes.convert(index, I32), uniform(lanes.b.constant(I32, PLANE_DIM))
    wide = lanes.compute("add", wide, uniform(lanes.b.constant(I32, step)))
    return lanes.compute("add", lanes.compute("mul", wide, width), lanes.numbers)
