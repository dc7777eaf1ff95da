"""The record of what the engines did."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from accel_emu.errors import Site

KEPT_EVENTS = 4096


class Event(NamedTuple):
    operation: str
    engine: str
    route: str  # such as "HBM -> DM"
    nbytes: int  # live bytes written, over all chips; every replica counts
    site: Site


class Trace:
    """The latest events, oldest first, and the bytes that all events moved on each route."""

    def __init__(self) -> None:
        self._events: deque[tuple[str, str, str, int, Site]] = deque(maxlen=KEPT_EVENTS)
        self._bytes: dict[str, int] = {}

    def record(self, operation: str, engine: str, route: str, nbytes: int, site: Site) -> None:
        self._events.append((operation, engine, route, nbytes, site))
        self._bytes[route] = self._bytes.get(route, 0) + nbytes

    def extend(self, events: Sequence[tuple[str, str, str, int, Site]]) -> None:
        self._events.extend(events)
        for _, _, route, nbytes, _ in events:
            self._bytes[route] = self._bytes.get(route, 0) + nbytes

    @property
    def bytes_moved(self) -> Counter[str]:
        return Counter(self._bytes)

    def clear(self) -> None:
        self._events.clear()
        self._bytes.clear()

    def __len__(self) -> int:
        return len(self._events)

    def __iter__(self) -> Iterator[Event]:
        return map(Event._make, list(self._events))

    def __getitem__(self, index: int) -> Event:
        return Event._make(self._events[index])
