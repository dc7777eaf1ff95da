"""`Slice`, `Tensor` and `Array`: the memory that a kernel indexes. Every access is checked."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, NoReturn, Self

from accel_emu.cube import arithmetic, maths, types
from accel_emu.cube.casts import as_scalar, bits_of, from_bits
from accel_emu.cube.loops import repeat
from accel_emu.cube.tracer import Origin, current
from accel_emu.cube.values import (
    Scalar,
    Traced,
    Vector,
    check_vector_size,
    known_integer,
    scalar_as,
)
from accel_emu.errors import HardwareRuleError, KernelError, OutOfBoundsError, ReadOnlyError
from accel_emu.ir import cube_nodes
from accel_emu.ir.builder import Value
from accel_emu.ir.cube_nodes import SHARED
from accel_emu.ir.cuda_cube import alignment
from accel_emu.ir.nodes import U8, U32, Pointer, Register, Type
from accel_emu.layout.dtypes import DType


def stored_type(dtype: DType) -> Type:
    return U8 if types.width(dtype) < 8 or dtype == types.boolean else types.ir_type(dtype)


def _is_plain(dtype: DType) -> bool:
    return types.width(dtype) >= 8 and dtype != types.boolean


@dataclass(eq=False, repr=False)
class Slice(Traced):
    """Consecutive elements of global, shared or local memory, read as scalars or as vectors."""

    memory: Pointer
    dtype: DType
    origins: frozenset[Origin]
    start: Any  # in elements
    cells: Any  # likewise
    lanes: int = 0  # of its vectors; 0 for scalars
    is_packed: bool = False  # two values to a byte
    is_mutable: bool = True
    run_time_fields = ("start", "cells", "origins")

    def __repr__(self) -> str:
        return " or ".join(sorted(map(str, self.origins)))

    @property
    def space(self) -> str:
        is_local = self.memory in self.builder.cube.locals
        return "shared" if self.memory == SHARED else "local" if is_local else "global"

    def note(self, use: str) -> None:
        for origin in self.origins:
            if origin.freed_at:
                raise KernelError(f"{origin} is used after its free() at {origin.freed_at}")
            origin.uses.add(use)
        if use == "write" and not self.is_mutable:
            raise ReadOnlyError(f"this slice of {self} is read-only; use as_mut_slice()")

    def vector_size(self) -> int:
        return self.lanes or 1

    def buffer_len(self) -> Any:
        """How many scalars or vectors can be indexed."""
        return self.cells // self.vector_size()

    def len(self) -> Any:
        return self.buffer_len()

    def is_empty(self) -> Any:
        return self.len() == 0

    def as_ptr(self) -> Any:
        """Its byte address in shared memory, or its offset from an aligned address elsewhere."""
        self.note("address")
        return self.start // 2 if self.is_packed else self.start * self.dtype.itemsize

    as_mut_ptr = as_ptr

    def _plain(self, **changes: Any) -> "Slice":
        return Slice(**{each.name: getattr(self, each.name) for each in fields(Slice)} | changes)

    def as_slice(self) -> "Slice":
        return self._plain(is_mutable=False)

    def as_mut_slice(self) -> "Slice":
        self.note("write")
        return self._plain()

    def as_mut_unchecked(self) -> "Slice":
        return self._plain(is_mutable=True)

    def as_scalars(self) -> Self:
        return replace(self, lanes=0)

    def as_vectorized(self) -> Self:
        return self.with_vector_size(self.vector_size())

    def with_vector_size(self, size: int) -> Self:
        """The same elements, as vectors. Those left over at the end are dropped."""
        size = check_vector_size(size)
        if size > 1 and self.space != "local" and not self.is_packed:
            self.check_aligned(alignment(size * self.dtype.itemsize), f"a vector of {size}")
        return replace(self, lanes=size)

    as_vectorized_mut, with_vector_size_mut = as_vectorized, with_vector_size

    def check_aligned(self, nbytes: int, what: str) -> None:
        self.note("aligned")
        size = self.dtype.itemsize
        excess = as_scalar(self.start) % max(1, nbytes * (1 + self.is_packed) // size)
        self.builder.refuse_where(
            excess != 0,
            lambda n: HardwareRuleError(
                f"{what} needs an address that is a multiple of {nbytes} bytes, but this part of "
                f"{self} starts {n * size / (1 + self.is_packed):g} bytes past one"
            ),
            excess,
        )

    def downcast(self, dtype: Any) -> Self:
        """Asserts the element type."""
        if (wanted := types.as_dtype(dtype)) != self.dtype:
            raise KernelError(
                f"{self} holds {types.name(self.dtype)}, not {types.name(wanted)}; cast or "
                "reinterpret its values instead"
            )
        return self

    downcast_mut = downcast

    def slice(self, start: Any, stop: Any) -> "Slice":
        length = self.buffer_len()
        first, end = (as_scalar(each).as_index() for each in (start, stop))
        self.builder.refuse_where(
            (first < 0) | (first > end) | (end > length),
            lambda a, b, n: OutOfBoundsError(
                f"the slice [{a}:{b}] is outside {self}, whose length is {n}", index=b, length=n
            ),
            first,
            end,
            length,
        )
        most, size = as_scalar(length).high, self.vector_size()
        offset, count = (_clamped(each, most) * size for each in (first, end - first))
        return self._plain(start=self.start + offset, cells=count)

    slice_mut = slice

    def _part(self, key: Any) -> "Slice":
        if key.step is not None:
            raise KernelError("a slice cannot have a step")
        return self.slice(
            0 if key.start is None else key.start,
            self.buffer_len() if key.stop is None else key.stop,
        )

    def position(self, index: Any) -> Any:
        """The element at which a checked index starts."""
        return (
            self.start
            + arithmetic.check_index(index, self.buffer_len(), str(self)) * self.vector_size()
        )

    def lanes_at(self, index: Any) -> "Slice":
        return self._plain(start=self.position(index), cells=self.vector_size(), lanes=0)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return self._part(key)
        self.note("read")
        at, count = self.position(key), self.vector_size()
        if self.is_packed:
            bits = [
                self._read((at + n) >> 1, 1)[0] >> _nibble(at + n, 2, U8) & 0xF
                for n in range(count)
            ]
        else:
            bits = self._read(at, count)
        items = [
            Scalar(x, self.dtype) if _is_plain(self.dtype) else from_bits(x, self.dtype)
            for x in bits
        ]
        return Vector(items) if self.lanes else items[0]

    def _read(self, at: Scalar, count: int) -> list[Value]:
        b = self.builder
        results = tuple(Register(stored_type(self.dtype), b.name()) for _ in range(count))
        b.emit(cube_nodes.Read(results, self.memory, at.value.operand, subject=self.origins))
        return [Value(b, each) for each in results]

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(key, slice):
            return self._part(key).copy_from_slice(value)
        self.note("write")
        count = self.vector_size()
        given = value.items if isinstance(value, Vector) and len(value) > 1 else (value,) * count
        if len(given) != count:
            raise KernelError(
                f"{value} does not fit one element of {self}, which takes {count}; use "
                f"with_vector_size({len(given)})"
            )
        items, at, b = (
            [scalar_as(each, self.dtype) for each in given],
            self.position(key),
            self.builder,
        )
        bits = [each.value if _is_plain(self.dtype) else bits_of(each) for each in items]
        if not self.is_packed:
            b.emit(
                cube_nodes.Write(
                    self.memory,
                    at.value.operand,
                    tuple(x.operand for x in bits),
                    subject=self.origins,
                )
            )
            return
        self.note("atomic")
        for n, nibble in enumerate(bits):  # another unit may own the rest of the byte
            word, shift = ((at + n) >> 3).value.operand, _nibble(at + n, 8, U32)
            for name, mask in (
                ("and", ~(b.constant(U32, 0xF) << shift)),
                ("or", nibble.convert(U32) << shift),
            ):
                b.emit(
                    cube_nodes.Update(
                        Register(U32, b.name()),
                        name,
                        self.memory,
                        word,
                        (mask.operand,),
                        False,
                        subject=self.origins,
                    )
                )

    def copy_from_slice(self, source: "Slice") -> None:
        check_alike(source, self, "copy_from_slice")
        self.builder.refuse_where(
            as_scalar(source.cells) != self.cells,
            lambda have, want: OutOfBoundsError(
                f"{have} elements of {source} cannot be copied into {want} of {self}"
            ),
            source.cells,
            self.cells,
        )
        target, origin = self.as_scalars(), source.as_scalars()
        with repeat(self.cells) as index:
            target[index] = origin[index]

    def __iter__(self) -> NoReturn:
        raise KernelError(f"only a `for` statement can walk {self}")

    def __bool__(self) -> NoReturn:
        raise KernelError(f"{self} is neither true nor false; use is_empty()")

    def as_stages(self) -> Any:
        from accel_emu.cube.tiles import Stage  # it is written on this class

        return Stage(self.as_scalars())


def _nibble(at: Scalar, per_word: int, type: Type) -> Value:
    shift: Value = (at % per_word * 4).value.convert(type)
    return shift


def _clamped(number: Scalar, most: int) -> Any:
    """With the bounds that a passed check gives it."""
    index, (low, high) = (
        number.cast(current().index_type),
        (max(0, number.low), min(most, number.high)),
    )
    return (
        low
        if low == high
        else Scalar(index.value, index.dtype, (low, high) if low < high else None)
    )


def check_alike(source: Any, target: Any, operation: str) -> None:
    for each in (source, target):
        if not isinstance(each, Slice):
            raise KernelError(f"{operation} takes slices, not {each!r}")
    if source.dtype != target.dtype:
        raise KernelError(
            f"{operation} does not convert, but {source} holds {types.name(source.dtype)} and "
            f"{target} holds {types.name(target.dtype)}"
        )


@dataclass(eq=False, repr=False)
class Tensor(Slice):
    """An argument. It is indexed flat, and its shape and strides count elements."""

    sizes: tuple[Scalar, ...] = ()
    strides: tuple[Scalar, ...] = ()

    def rank(self) -> int:
        return len(self.sizes)

    def shape(self, dim: Any) -> Any:
        return arithmetic.pick(self.sizes, dim, f"the shape of {self}")

    def stride(self, dim: Any) -> Any:
        self.note("strides")
        return arithmetic.pick(self.strides, dim, f"the strides of {self}")

    def coordinate(self, index: Any, dim: Any) -> Any:
        return index // maths.max(self.stride(dim), 1) % self.shape(dim)

    def len(self) -> Any:
        """How many scalars or vectors it holds. Its buffer is longer if it has gaps."""
        self.note("len")
        total = as_scalar(math.prod(self.sizes)).cast(self.builder.index_type)
        return (
            Scalar(total.value, total.dtype, (0, types.limits(total.dtype)[1]))
            // self.vector_size()
        )

    def as_matrices(self) -> Any:
        from accel_emu.cube.tiles import Matrices  # it is written on this class

        return Matrices(self.as_scalars())


class Array:
    """A unit's own array."""

    def __new__(cls, dtype: Any, length: int, vector_size: int | None = None) -> Slice:  # type: ignore[misc]
        b, element = current(), types.as_dtype(dtype)
        lanes = 0 if vector_size is None else check_vector_size(vector_size)
        cells = known_integer(length, "an array's length") * (lanes or 1)
        memory = b.local_array(stored_type(element), cells)
        return Slice(memory, element, frozenset([Origin(None, b.site)]), 0, cells, lanes)

    new = classmethod(__new__)
