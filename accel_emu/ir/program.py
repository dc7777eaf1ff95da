"""Programs: what happens to each cell on its way through a plan."""

from typing import NamedTuple

from accel_emu.ir import formulas
from accel_emu.ir.builder import Builder, Index, Value
from accel_emu.ir.formulas import FIRST, Formula
from accel_emu.ir.nodes import U8, U32, Pointer, Type


class Program(NamedTuple):
    """By default a copy of the one source, or with no source a fill with one 64-bit scalar."""

    bits: tuple[int, ...]  # the width of a cell in the destination, then in each source
    formula: Formula = FIRST
    scalars: int = 0

    @property
    def is_copy(self) -> bool:
        return self == ((self.bits[0],) * 2, FIRST, 0)

    @property
    def is_fill(self) -> bool:
        return self.formula == FIRST and len(self.bits) == 1

    @property
    def words(self) -> int:
        """The scalars that a launch is given."""
        return 1 if self.is_fill else self.scalars

    @property
    def folds(self) -> bool:
        """Whether its plans have more columns, as `layout.sequences` describes."""
        return any(isinstance(part, formulas.Fold) for part in formulas.walk(self.formula))


def cell_type(bits: int) -> Type:
    return Type("u", max(bits, 8))


class Cells(NamedTuple):
    """An array of cells that a kernel reads or writes. 4-bit cells go low half first."""

    builder: Builder
    pointer: Pointer
    bits: int
    aligned: bool = False  # whether a vector's address is a multiple of its size
    is_askew: bool = False  # whether a run of 4-bit cells may start or end inside a byte
    is_alone: bool = False  # whether no other thread writes the other half of a 4-bit cell's byte

    def _alignment(self, lanes: int) -> int:
        return min(16, max(1, lanes * self.bits // 8)) if self.aligned else 1

    def byte(self, index: Index) -> Index:
        return index >> 1 if self.bits == 4 else index * (self.bits // 8)

    def load(self, index: Value, lanes: int) -> Value:
        """Consecutive cells. Unless it is askew, several 4-bit cells fill whole bytes."""
        b, at = self.builder, self.byte(index)
        if self.bits != 4:
            return b.load(Type("u", self.bits, lanes), self.pointer, at, self._alignment(lanes))
        if lanes == 1:
            return (b.load(U8, self.pointer, at) >> ((index & 1) * 4).convert(U8)) & 0xF
        if lanes % 2:
            most, last = self.load(index, lanes - 1), self.load(index + (lanes - 1), 1)
            return b.shuffle([most, last.splat(lanes - 1)], range(lanes))
        pairs = b.load(U8.vector(lanes // 2), self.pointer, at, self._alignment(lanes))
        if self.is_askew:
            later = b.load(pairs.type, self.pointer, self.byte(index + 1))
            is_odd = (index & 1).equals(1).splat(lanes // 2)
            pairs = is_odd.select((pairs >> 4) | (later << 4), pairs)
        wide = pairs.convert(Type("u", 16))
        return ((wide | (wide << 4)) & 0x0F0F).bitcast(U8)

    def gather(self, index: Value, lanes: int, stride: Index) -> Value:
        if isinstance(stride, int) and stride in (0, 1):
            return self.load(index, lanes) if stride else self.load(index, 1).splat(lanes)
        cells = [self.load(index + stride * lane, 1) for lane in range(lanes)]
        return self.builder.shuffle(cells, range(lanes))

    def store(self, index: Value, value: Value, streaming: bool = False) -> None:
        b, lanes = self.builder, value.type.lanes
        if self.bits == 4 and lanes == 1 and self.is_alone:
            shift, old = ((index & 1) * 4).convert(U8), b.load(U8, self.pointer, index >> 1)
            b.store(self.pointer, index >> 1, old ^ (((old >> shift) ^ value) & 0xF) << shift)
            return
        if self.bits == 4 and lanes == 1:
            # Another work item may own the other half of the byte.
            word, shift = (index >> 3) * 4, ((index & 7) * 4).convert(U32)
            if self.is_askew:  # and one that overlaps this may be writing the same cell
                b.atomic("and", U32, self.pointer, word, ~(b.constant(U32, 0xF) << shift))
                b.atomic("or", U32, self.pointer, word, (value.convert(U32) & 0xF) << shift)
                return
            old = b.load(U32, self.pointer, word, 4)
            change = (((old >> shift) ^ value.convert(U32)) & 0xF) << shift
            b.atomic("xor", U32, self.pointer, word, change)
            return
        if self.bits == 4:
            wide = (value & 0xF).bitcast(Type("u", 16))
            value = (wide | (wide >> 4)).convert(U8)
        alignment = value.type.nbytes if streaming else self._alignment(lanes)
        b.store(self.pointer, self.byte(index), value, alignment, streaming)
