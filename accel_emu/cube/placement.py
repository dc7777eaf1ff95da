"""Puts a launch's arguments where its back end can reach them, and brings them back."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from accel_emu.backend.base import Backend
from accel_emu.check.watch import overlapping
from accel_emu.cube.arguments import ALIGNMENT, Argument
from accel_emu.errors import ArgumentError, HardwareRuleError
from accel_emu.layout import dtypes
from accel_emu.tiles import operands
from accel_emu.tiles.strided import Stored, Strided, dense_layout

# Each argument's address, and the packed elements to skip there.
Places = dict[Argument, tuple[int, int]]


def _bytes_at(memory: Strided, start: int, stop: int) -> Any:
    """Some of the memory around an array, as an array of its library."""
    if isinstance(memory.owner, np.ndarray):
        return np.asarray((ctypes.c_uint8 * (stop - start)).from_address(start))
    return type(memory.owner)(
        (stop - start,), np.uint8, memory.owner.data + (start - memory.pointer)
    )


def common_chips(arguments: Sequence[Argument]) -> list[tuple[int | None, dict[Argument, int]]]:
    """Each chip, and its place among the parts of each device tensor."""
    places: dict[Argument, dict[int, int]] = {}
    for each in arguments:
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


class Placement:
    """Gives each argument an address. `finish` brings back what had to be copied."""

    def __init__(self, backend: Backend, arguments: Sequence[Argument]) -> None:
        self._backend, self._arguments = backend, arguments
        self._undo: list[Callable[[], None]] = []
        self._addresses: dict[Argument, int] = {}
        for each in arguments:
            each.check()
        self.chips = common_chips(arguments)
        self._take_arrays([each for each in arguments if not each.memory])
        # Making one writable may move another that shares its bytes, so those come first.
        for each in sorted(arguments, key=lambda each: not each.is_written):
            assert each.memory
            self._addresses[each] = each.memory.address(each.is_written)
        foreign = [
            x
            for x in arguments
            if x.memory and not x.memory.ref and not backend.holds(x.memory.owner)
        ]
        for group in overlapping([each.span(self._addresses[each], 0) for each in foreign]):
            self._bring_in([foreign[number] for number in group])

    def _take_arrays(self, arguments: list[Argument]) -> None:
        """A kernel that asks for no strides gets a dense copy of an array that has gaps."""
        copies: dict[Any, Any] = {}
        copied = [each for each in arguments if not each.can_lie_in_place]
        for each in copied:
            self._check_unshared(each)
            if each.identity not in copies:
                copies[each.identity] = each.array.astype(each.dtype, order="C")
            if each.is_written:
                self._undo.append(partial(each.array.__setitem__, ..., copies[each.identity]))
        for each in arguments:
            array: Any = copies.get(each.identity, each.array) if copies else each.array
            dense = dense_layout(array.shape, array.itemsize)[0]
            strides, address = (
                dense if array.flags.c_contiguous else array.strides,
                operands.address_of(array),
            )
            each.memory = Strided(self._backend, each.dtype, array.shape, strides, address, array)

    def _check_unshared(self, copied: Argument) -> None:
        array, strides = copied.array, copied.array.strides
        for other in self._arguments:
            theirs = (
                other.memory.owner
                if other.memory and not other.memory.ref
                else getattr(other, "array", None)
            )
            is_alike = not other.memory and other.identity == copied.identity
            if (
                (copied.is_written or other.is_written)
                and type(theirs) is type(array)
                and not is_alike
                and np.shares_memory(array, theirs)
            ):
                raise ArgumentError(
                    f"{copied.name} shares memory with {other.name}, but its strides "
                    f"{strides} need a copy, which would not; pass contiguous arrays, "
                    f"or index {copied.name} by its stride()"
                )

    def _bring_in(self, group: list[Argument]) -> None:
        """Arrays that overlap are copied as one, so that they still do."""
        backend, memories = self._backend, [each.memory for each in group if each.memory]
        start, stop = memories[0].pointer, max(x.pointer + x.footprint.stop for x in memories)
        anchor = next((each.memory.pointer for each in group if each.map and each.memory), 0)
        skew = (start - anchor) % ALIGNMENT
        buffer = backend.allocate(skew + stop - start + 2 * ALIGNMENT)
        skew += -buffer.pointer % ALIGNMENT
        theirs = _bytes_at(memories[0], start, stop)
        ours = backend.expose(buffer, dtypes.u8, (buffer.nbytes,))[skew : skew + stop - start]
        copy_array(ours, theirs)
        for each, memory in zip(group, memories, strict=True):
            at = memory.pointer - start
            self._addresses[each] = buffer.pointer + skew + at
            part = slice(at, at + memory.footprint.stop * each.is_written)
            self._undo.append(lambda part=part: copy_array(theirs[part], ours[part]))  # type: ignore[misc]

    @contextmanager
    def on_chip(self, places: dict[Argument, int]) -> Iterator[Places]:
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
                    and (offset - within) % ALIGNMENT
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


def copy_array(target: Any, source: Any) -> None:
    if not target.size:
        return
    if isinstance(target, np.ndarray):
        target[...] = source if isinstance(source, np.ndarray) else source.get()
    elif isinstance(source, np.ndarray):
        target.set(source)
    else:
        target[...] = source
