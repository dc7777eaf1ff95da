"""Which operations must wait for which: for their data, and for room in an on-chip memory."""

from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from accel_emu.layout import regions
from accel_emu.layout.nest import divide
from accel_emu.machine.shape import HBM, Memory, Shape
from accel_emu.machine.spec import ChipSpec
from accel_emu.machine.trace import Entry

_MOST_VIEWS = 8  # of one tensor that are told apart; older ones count as all of it
_MOST_USERS = 8  # beyond which a join stands for them
_AWAITED = ("HBM -> host", "cube kernel")  # routes whose end the host waits for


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
    __slots__ = ("high", "low", "shape", "start", "users")

    def __init__(self, shape: Shape, start: int) -> None:
        self.shape, self.start, self.low = shape, start, start % shape.pitch
        self.high, self.users = self.low + _reach(shape), [-1]

    def meets(self, other: "_View") -> bool:
        later, earlier = (self, other) if self.start >= other.start else (other, self)
        return _meet(later.shape, earlier.shape, later.start - earlier.start)


class _Memory:
    """Hands out the bytes that have been free the longest."""

    def __init__(self, capacity: int) -> None:
        self.used = self.peak = 0
        self._free: deque[list[Any]] = deque([[capacity, ()]])

    def take(self, nbytes: int) -> list[int]:
        self.used += nbytes
        if self.used > self.peak:
            self.peak = self.used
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
        self.waits: list[Sequence[int]] = []
        self.numbers: list[int] = []
        self.barriers: list[int] = []
        sizes = {Memory.DM: spec.dm_bytes, Memory.TRF: spec.trf_bytes, Memory.VRF: spec.vrf_bytes}
        self._memories = {memory: _Memory(nbytes) for memory, nbytes in sizes.items()}
        # A list of users has the last writer, and then the readers since. Each tensor has one for
        # all of itself; if it has views, that stands for the forgotten ones.
        self._users: dict[int, list[int]] = {}
        self._views: dict[int, dict[tuple[Shape, int], _View]] = {}
        self._survey(entries)
        self._barrier = settled = -1
        for number, entry in enumerate(entries):
            if (route := entry[0][2]) == "cube kernel":
                self._hold_host(range(settled, len(self.numbers)))
                settled = self._barrier
            node = self._add(number, entry)
            if route in _AWAITED:
                self._hold_host([node])
        self.peak_dm_bytes = self._memories[Memory.DM].peak

    def _survey(self, entries: Sequence[Entry]) -> None:
        """Finds each tensor's last use. One that is read first was there from the start."""
        self._written = {id(entry[2]) for entry in entries if len(entry) > 2}
        last = self._last = dict[int, int]()
        for number, entry in enumerate(entries):
            for at in range(len(entry) - 3, 0, -3):
                if tenant := entry[at]:
                    if at > 2 and id(tenant) not in last:
                        self._admit(tenant)
                    last[id(tenant)] = number

    def _admit(self, tenant: Any) -> list[int]:
        """Its first write waits for those who used its room before."""
        memory = self._memories.get(tenant[2].memory)
        users = self._users[id(tenant)] = [-1, *memory.take(tenant[0])] if memory else [-1]
        return users

    def _node(self, number: int, waits: Sequence[int]) -> int:
        self.waits.append([each for each in waits if each >= 0])
        self.numbers.append(number)
        return len(self.numbers) - 1

    def _hold_host(self, nodes: Sequence[int]) -> None:
        """Nothing more is issued until these have ended."""
        self._barrier = self._node(-1, [self._barrier, *nodes])
        self.barriers.append(self._barrier)

    def _add(self, number: int, entry: Entry) -> int:
        waits, touched = [self._barrier], []
        for at in range(2, len(entry), 3):
            if not (tenant := entry[at]):
                continue
            shape, key = entry[at + 1], id(tenant)
            if key not in self._written and shape.memory is HBM:
                continue
            users = self._users.get(key) or self._admit(tenant)
            if at == 2:
                waits += users
            else:
                waits.append(users[0])
            if shape is not tenant[2] or entry[at + 2] or key in self._views:
                users = self._wait_for_views(key, shape, int(entry[at + 2]), at == 2, waits)
            elif len(users) > _MOST_USERS:
                users[1:] = [self._node(-1, users[1:])]
            touched.append((at, key, tenant, users))
        node = self._node(number, waits)
        for at, key, tenant, users in touched:
            if at == 2:
                users[:] = (node,)
            else:
                users.append(node)
            if self._last[key] == number:
                self._release(tenant)
        return node

    def _release(self, tenant: Any) -> None:
        users, views = self._users.pop(id(tenant), None), self._views.pop(id(tenant), None)
        if users and (memory := self._memories.get(tenant[2].memory)):
            for view in views.values() if views else ():
                users += view.users
            memory.give_back(
                tenant[0], users if len(users) < _MOST_USERS else [self._node(-1, users)]
            )

    def _wait_for_views(
        self, key: int, shape: Shape, start: int, writes: bool, waits: list[int]
    ) -> list[int]:
        """Adds to `waits`, and gives the view's own users."""
        views = self._views.setdefault(key, {})
        # The latest come last, so that none of this operation's own is forgotten.
        known = views.pop((shape, start), None)
        own = views[shape, start] = known or _View(shape, start)
        low, high = own.low, own.high
        for view in views.values():
            if view is own or (view.low <= high and low <= view.high and own.meets(view)):
                waits += view.users if writes else view.users[:1]
        if len(own.users) > _MOST_USERS:
            own.users[1:] = [self._node(-1, own.users[1:])]
        if len(views) > _MOST_VIEWS:
            old = [self._users[key], *(views.pop(x).users for x in [*views][: _MOST_VIEWS // 2])]
            writers, readers = [x[0] for x in old], [node for x in old for node in x[1:]]
            old[0][:] = [self._node(-1, nodes) for nodes in (writers, readers) if nodes]
        return own.users
