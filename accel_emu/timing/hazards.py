"""Which operations must wait for which: for their data, and for room in an on-chip memory."""

from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from accel_emu.layout import regions
from accel_emu.layout.nest import divide
from accel_emu.machine.shape import Memory, Shape
from accel_emu.machine.spec import ChipSpec
from accel_emu.machine.trace import Entry

_MOST_VIEWS = 12  # of one tensor that are told apart; older ones count as all of it
_AWAITED = ("HBM -> host", "cube kernel")  # routes after which the host goes on


@lru_cache(maxsize=8192)
def _reach(shape: Shape) -> int:
    """The last live offset in a slice, or in a chip's HBM."""
    return max(box.last(0) for box in divide(shape.live, 0, shape.pitch))


@lru_cache(maxsize=1 << 16)
def _meet(one: Shape, other: Shape, gap: int) -> bool:
    """Whether two views share a cell, where the first starts so much later."""
    shifted = [box.shift(0, gap) for box in one.live]
    return any(regions.partition(shifted, 0, box)[0] for box in other.live)


class _View:
    __slots__ = ("high", "low", "readers", "shape", "start", "writer")

    def __init__(self, shape: Shape, start: int) -> None:
        self.shape, self.start, self.low = shape, start, start % shape.pitch
        self.high, self.writer, self.readers = self.low + _reach(shape), -1, list[int]()


class _Tensor:
    __slots__ = ("last", "old_readers", "old_writers", "room", "views")

    def __init__(self) -> None:
        self.views: dict[tuple[Shape, int], _View] = {}
        self.old_writers = self.old_readers = -1  # joins of the forgotten views' operations
        self.room: list[int] = []  # operations that used its memory before it

    def users(self) -> list[int]:
        found = [self.old_writers, self.old_readers]
        for view in self.views.values():
            found += view.writer, *view.readers
        return found


class _Memory:
    """Hands out the bytes that have been free the longest."""

    def __init__(self, capacity: int) -> None:
        self.used = self.peak = 0
        self._free: deque[list[Any]] = deque([[capacity, ()]])

    def take(self, nbytes: int) -> list[int]:
        self.used += nbytes
        self.peak = max(self.peak, self.used)
        users: list[int] = []
        while nbytes > 0 and self._free:
            oldest = self._free[0]
            users += oldest[1]
            nbytes, oldest[0] = nbytes - oldest[0], oldest[0] - nbytes
            if oldest[0] <= 0:
                self._free.popleft()
        return users

    def give_back(self, nbytes: int, users: list[int]) -> None:
        self.used -= nbytes
        self._free.append([nbytes, users])


class Hazards:
    """A graph of the entries, and of joins that take no time. Edges point to earlier nodes.

    `numbers` has each node's entry, or -1 for a join; `barriers` are the joins across all chips.
    """

    def __init__(self, entries: Sequence[Entry], spec: ChipSpec) -> None:
        self.waits: list[tuple[int, ...]] = []
        self.numbers: list[int] = []
        self.barriers: list[int] = []
        sizes = {Memory.DM: spec.dm_bytes, Memory.TRF: spec.trf_bytes, Memory.VRF: spec.vrf_bytes}
        self._memories = {memory: _Memory(nbytes) for memory, nbytes in sizes.items()}
        self._tensors: dict[int, _Tensor] = {}
        self._survey(entries)
        self._barrier = -1
        for number, entry in enumerate(entries):
            if entry[0][2] == "cube kernel":
                self._wait_for_all()
            self._add(number, entry)
            if entry[0][2] in _AWAITED:
                self._wait_for_all()
        self.peak_dm_bytes = self._memories[Memory.DM].peak

    def _survey(self, entries: Sequence[Entry]) -> None:
        """Finds each tensor's last use. One that is read first was there from the start."""
        self._last: dict[int, int] = {}
        self._written = {id(entry[2]) for entry in entries if len(entry) > 2 and entry[2]}
        for number, entry in enumerate(entries):
            for tenant in entry[5::3]:
                if tenant and id(tenant) not in self._last:
                    self._admit(tenant)
                self._last[id(tenant)] = number
            if len(entry) > 2:
                self._last[id(entry[2])] = number

    def _admit(self, tenant: Any) -> _Tensor:
        tensor = self._tensors[id(tenant)] = _Tensor()
        if memory := self._memories.get(tenant[2].memory):
            tensor.room = memory.take(tenant[0])
        return tensor

    def _node(self, number: int, waits: Sequence[int]) -> int:
        distinct = set(waits)
        distinct.discard(-1)
        self.waits.append(tuple(distinct))
        self.numbers.append(number)
        return len(self.numbers) - 1

    def _wait_for_all(self) -> None:
        self._barrier = self._node(-1, range(self._barrier, len(self.numbers)))
        self.barriers.append(self._barrier)

    def _add(self, number: int, entry: Entry) -> None:
        waits, touched = [self._barrier], []
        for at in range(2, len(entry), 3):
            tenant, shape, start = entry[at : at + 3]
            if not tenant or (shape.memory is Memory.HBM and id(tenant) not in self._written):
                continue
            tensor = self._tensors.get(id(tenant)) or self._admit(tenant)
            view = self._view(tensor, shape, int(start))
            waits.append(tensor.old_writers)
            if at == 2:
                waits += tensor.old_readers, *tensor.room
            for other in tensor.views.values():
                if other is view or _overlap(view, other):
                    waits.append(other.writer)
                    if at == 2:
                        waits += other.readers
            touched.append((at, tenant, view))
        node = self._node(number, waits)
        for at, _, view in touched:
            if at == 2:
                view.writer, view.readers = node, []
            else:
                view.readers.append(node)
        for _, tenant, _ in touched:
            done = self._tensors.pop(id(tenant), None) if self._last[id(tenant)] == number else None
            if done and (memory := self._memories.get(tenant[2].memory)):
                memory.give_back(tenant[0], self._few(done.users()))

    def _few(self, nodes: list[int]) -> list[int]:
        return nodes if len(nodes) < 8 else [self._node(-1, nodes)]

    def _view(self, tensor: _Tensor, shape: Shape, start: int) -> _View:
        views = tensor.views
        if view := views.get((shape, start)):
            view.readers = self._few(view.readers)
            return view
        if len(views) >= _MOST_VIEWS:
            old = [views.pop(key) for key in list(views)[: _MOST_VIEWS // 2]]
            readers = [node for each in old for node in each.readers]
            tensor.old_writers = self._node(-1, [tensor.old_writers, *(x.writer for x in old)])
            if readers:
                tensor.old_readers = self._node(-1, [tensor.old_readers, *readers])
        view = views[shape, start] = _View(shape, start)
        return view


def _overlap(one: _View, other: _View) -> bool:
    if one.high < other.low or other.high < one.low:
        return False
    later, earlier = (one, other) if one.start >= other.start else (other, one)
    return _meet(later.shape, earlier.shape, later.start - earlier.start)
