"""Puts a launch's tensors, arrays and maps where its back end can reach them, and back."""

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from accel_emu.backend.base import Backend, MapArgument
from accel_emu.backend.cubes import DriverMap
from accel_emu.cube import signatures, types
from accel_emu.cube.signatures import NARROW, PLACE, Mapped, Memory
from accel_emu.cube.tracer import Origin
from accel_emu.errors import ArgumentError, HardwareRuleError, ReadOnlyError, Site
from accel_emu.layout import dtypes
from accel_emu.machine import holes
from accel_emu.machine.machine import Machine
from accel_emu.machine.shape import HBM
from accel_emu.machine.tensor import OnDevice
from accel_emu.tiles import operands
from accel_emu.tiles.strided import Stored, Strided, dense_layout
from accel_emu.tiles.tensor_map import TensorMap

_ALIGNMENT = 32  # the most that any access needs of global memory


class Argument:
    """A tensor, a view, an array or a tensor map. `origin` says what the kernel does with it."""

    origin: Origin

    def __init__(self, value: Any, name: str, machine: Machine | None) -> None:
        self.name, self.map = f"`{name}`", value if isinstance(value, TensorMap) else None
        self.memory: Strided | None = None
        if self.map or isinstance(value, OnDevice):
            self.memory = (
                self.map._tensor if self.map else Stored(value, self.name, may_be_packed=True)
            )
            self.dtype, self.shape = self.memory.dtype, self.memory.shape
            steps = list(self.memory.steps)
        else:
            self.array, self.is_writable = operands.as_array(value)
            self.dtype, self.shape = types.as_dtype(self.array.dtype.type), self.array.shape
            steps = [abs(stride) // self.dtype.itemsize for stride in self.array.strides]
        if self.memory and (ref := self.memory.ref):
            if ref.shape.memory is not HBM:
                raise ArgumentError(
                    f"{self.name} is in {ref.shape.memory.label}; a kernel takes HBM tensors"
                )
            if machine:
                machine.check_owns(ref.storage.machine, self.name)
        is_packed = isinstance(self.memory, Stored) and types.width(self.dtype) == 4
        is_wide = (
            max(math.prod(self.shape), signatures.span(self.shape, steps), *self.shape, 0) >= NARROW
        )
        self.kind: Memory | Mapped = Memory(self.dtype, len(self.shape), is_packed, is_wide)
        self.is_wide, self.is_packed = is_wide, is_packed
        if self.map:
            self.kind = Mapped.of(self.kind, self.map._descriptor)

    @property
    def is_written(self) -> bool:
        return "write" in self.origin.uses

    def check(self) -> None:
        uses, memory = self.origin.uses, self.memory
        if self.is_written and memory:
            memory.check_writable(f"{self.name}, which the kernel writes,")
        elif self.is_written and not self.is_writable:
            raise ReadOnlyError(
                f"{self.name}, which the kernel writes, is read-only; pass a writable array"
            )
        if memory and not memory.footprint.is_dense and "len" in uses and "strides" not in uses:
            raise ArgumentError(
                f"{self.name} has gaps (shape {memory.shape}, byte strides {memory.strides}), but "
                "the kernel takes its len() and never its stride(), so it would index the gaps"
            )

    def words(self, address: int, skipped: int = 0) -> bytes:
        """`skipped` elements lie between the address and the first."""
        assert self.memory
        size, steps = self.dtype.itemsize, self.memory.steps
        start = (address & 15) * (1 + self.is_packed) // size + skipped
        return PLACE.pack(address & -16, start) + signatures.layout_words(self.shape, steps)

    def for_tma(self, store: bool, address: int) -> MapArgument:
        assert self.map and self.memory
        described, size = self.map._descriptor, self.dtype.itemsize
        walk, options = described.walk, described.options
        strides = list(self.memory.strides)
        for axis in reversed(range(len(strides) - 1)):
            if self.shape[axis] == 1:  # the driver wants a valid one even here
                inner = (
                    strides[axis + 1] * self.shape[axis + 1]
                    if axis + 2 < len(strides)
                    else self.shape[-1] * size
                )
                strides[axis] = inner + -inner % _ALIGNMENT
        driver = DriverMap(
            "tf32" if options.tf32 else dtypes.NAMES[self.dtype], described.shape, strides,
            options.elem_stride, options.interleave, walk.swizzle.span * bool(walk.swizzle.bits),
            options.nan_fill, described.tile_size, [x for x, _ in described.corners],
            [x for _, x in described.corners], walk.row_bytes // size, walk.rows,
        )  # fmt: skip
        return MapArgument((self.map._store(None) if store else self.map._load)[0], driver, address)


def _bytes_at(memory: Strided, start: int, stop: int) -> Any:
    """Some of the memory around an array, as an array of its library."""
    if isinstance(memory.owner, np.ndarray):
        return np.asarray((ctypes.c_uint8 * (stop - start)).from_address(start))
    return type(memory.owner)(
        (stop - start,), np.uint8, memory.owner.data + (start - memory.pointer)
    )


class Placement:
    """Gives each argument an address. `finish` brings back what had to be copied."""

    def __init__(self, backend: Backend, arguments: Sequence[Argument]) -> None:
        self._backend, self._arguments = backend, arguments
        self._undo: list[Callable[[], None]] = []
        self._addresses: dict[Argument, int] = {}
        for each in arguments:
            each.check()
        self.chips = self._common_chips()
        copies: dict[int, Any] = {}
        for each in arguments:
            each.memory = each.memory or self._as_memory(each, copies)
        # Making one writable may move another that shares its bytes, so those come first.
        for each in sorted(arguments, key=lambda each: not each.is_written):
            assert each.memory
            self._addresses[each] = each.memory.address(each.is_written)
        foreign = [
            x
            for x in arguments
            if x.memory and not x.memory.ref and not backend.holds(x.memory.owner)
        ]
        for group in _overlapping(foreign):
            self._bring_in(group)

    def _common_chips(self) -> list[tuple[int | None, dict[Argument, int]]]:
        """Each chip, and its place among the parts of each device tensor."""
        places: dict[Argument, dict[int, int]] = {}
        for each in self._arguments:
            if isinstance(memory := each.memory, Stored) and memory.ref:
                places[each] = {
                    memory.ref.corner[0] + n: n for n in np.flatnonzero(memory.live).tolist()
                }
        if not places:
            return [(None, {})]
        first, chips = next(iter(places.items()))
        for each, theirs in places.items():
            if list(theirs) != list(chips):
                raise HardwareRuleError(
                    f"a chip runs the kernel on its own memory, but {first.name} is on chips "
                    f"{list(chips)} and {each.name} on {list(theirs)}; a bare number, as in "
                    f'chip="{max(len(chips), len(theirs))}", puts a copy on each'
                )
        return [(chip, {each: theirs[chip] for each, theirs in places.items()}) for chip in chips]

    def _as_memory(self, argument: Argument, copies: dict[int, Any]) -> Strided:
        """A kernel that asks for no strides gets a dense copy of an array that has gaps."""
        array, dtype = argument.array, argument.dtype
        size = dtype.itemsize
        is_usable = array.dtype == dtype and getattr(array.flags, "aligned", True)
        is_usable &= all(
            n < 2 or (x >= 0 and x % size == 0)
            for n, x in zip(array.shape, array.strides, strict=True)
        )
        if not is_usable or not (array.flags.c_contiguous or "strides" in argument.origin.uses):
            if id(array) not in copies:
                copies[id(array)] = array.astype(dtype, order="C")
            original, array = array, copies[id(array)]
            if argument.is_written:
                self._undo.append(lambda: original.__setitem__(..., array))
        strides = dense_layout(array.shape, size)[0] if array.flags.c_contiguous else array.strides
        return Strided(
            self._backend, dtype, array.shape, strides, operands.address_of(array), array
        )

    def _bring_in(self, group: list[Argument]) -> None:
        """Arrays that overlap are copied as one, so that they still do."""
        backend, memories = self._backend, [each.memory for each in group if each.memory]
        start, stop = memories[0].pointer, max(x.pointer + x.footprint.stop for x in memories)
        anchor = next((each.memory.pointer for each in group if each.map and each.memory), 0)
        skew = (start - anchor) % _ALIGNMENT
        buffer = backend.allocate(skew + stop - start + 2 * _ALIGNMENT)
        skew += -buffer.pointer % _ALIGNMENT
        theirs = _bytes_at(memories[0], start, stop)
        ours = backend.expose(buffer, dtypes.u8, (buffer.nbytes,))[skew : skew + stop - start]
        _copy(ours, theirs)
        for each, memory in zip(group, memories, strict=True):
            at = memory.pointer - start
            self._addresses[each] = buffer.pointer + skew + at
            part = slice(at, at + memory.footprint.stop * each.is_written)
            self._undo.append(lambda part=part: _copy(theirs[part], ours[part]))  # type: ignore[misc]

    def on_chip(self, places: dict[Argument, int]) -> Iterator[dict[Argument, tuple[int, int]]]:
        """Yields, once, each argument's address and the elements to skip there."""
        found, moved = {}, {}
        for each, address in self._addresses.items():
            memory, skipped = each.memory, 0
            if isinstance(memory, Stored) and memory.ref:
                storage = memory.ref.storage
                offset = address - storage.buffer.pointer + places[each] * memory.pitch
                offset, skipped = divmod(offset, 2) if each.is_packed else (offset, 0)
                address, within = storage.buffer.pointer + offset, offset % memory.pitch
                # On the hardware each chip's part is aligned, but here they follow each other.
                if (
                    not each.is_packed
                    and (offset - within) % _ALIGNMENT
                    and self._needs_alignment(storage)
                ):
                    if storage not in moved:
                        shard = Strided(
                            self._backend,
                            dtypes.u8,
                            (memory.pitch,),
                            (1,),
                            address - within,
                            storage.buffer,
                        )
                        moved[storage] = shard, operands.dense_copy(shard)
                    address = moved[storage][1].pointer + within
            found[each] = address, skipped
        yield found
        for shard, copy in moved.values():
            operands.copy(shard, copy)

    def _needs_alignment(self, storage: Any) -> bool:
        sharing = (
            x
            for x in self._arguments
            if x.memory and x.memory.ref and x.memory.ref.storage is storage
        )
        return any("aligned" in each.origin.uses for each in sharing)

    def finish(self) -> None:
        for undo in reversed(self._undo):
            undo()

    def settle(self, machine: Machine, failed_at: Site | None) -> None:
        """What a launch writes is defined, unless it failed."""
        for each in self._arguments:
            if (
                each.is_written
                and each.memory
                and (ref := each.memory.ref)
                and machine.check
                and not ref.storage.exported
            ):
                cause = failed_at and holes.Origin(
                    f"the launch that failed at {failed_at}", failed_at
                )
                live = tuple(ref.shape.live)
                spoiled = holes.holes_in(live, cause) if cause else ()
                ref.storage.holes = holes.write(
                    ref.storage.holes, ref.storage.shape.size, live, spoiled, ref.start
                )


def _copy(target: Any, source: Any) -> None:
    if not target.size:
        return
    if isinstance(target, np.ndarray):
        target[...] = source if isinstance(source, np.ndarray) else source.get()
    elif isinstance(source, np.ndarray):
        target.set(source)
    else:
        target[...] = source


def _overlapping(arguments: Sequence[Argument]) -> Iterator[list[Argument]]:
    group: list[Argument] = []
    stop = 0
    for start, size, _, each in sorted(
        (x.memory.pointer, x.memory.footprint.stop, id(x), x) for x in arguments if x.memory
    ):
        if group and start >= stop:
            yield group
            group = []
        group.append(each)
        stop = max(stop, start + size)
    if group:
        yield group
