"""The record of what the engines did."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from accel_emu.errors import Site
from accel_emu.layout.dtypes import DType
from accel_emu.layout.plan import Plan
from accel_emu.machine.shape import Shape

if TYPE_CHECKING:
    from accel_emu.machine.storage import Ref

KEPT_EVENTS = 4096


class Event(NamedTuple):
    operation: str
    engine: str
    route: str  # such as "HBM -> DM"
    nbytes: int  # live bytes written, over all chips; every replica counts
    site: Site


@dataclass(frozen=True, eq=False, slots=True)
class Move:
    """The work of a DMA or a parallel copy. With a `row_stride`, its third column is an index."""

    plan: Plan
    target: Shape
    source: Shape
    dtype: DType
    row_stride: int = 0


move_of = lru_cache(maxsize=8192)(Move)


class BoxRows(NamedTuple):
    """The work of a move of boxes, on each chip."""

    rows: int
    nbytes: int  # in each
    alignment: int
    slices: int  # that hold the stages, or 0 if they are in no DM


# An event's fields and its work; then the tenant, the shape and the start of each view, of which
# the first is written. It holds no tensor's memory, and is flat since a log has millions.
Entry: TypeAlias = tuple[Any, ...]


def entry_of(event: tuple[Any, ...], work: object, refs: "Sequence[Ref | None]") -> Entry:
    if len(refs) == 2 and (to := refs[0]) and (ref := refs[1]):  # most are, and this is quicker
        start = ref[2] + ref[0].tenant_start
        return event, work, to[0].tenant, to[1], to[2], ref[0].tenant, ref[1], start
    entry: Entry = event, work
    for ref in refs:
        entry += (ref[0].tenant, ref[1], ref[2] + ref[0].tenant_start) if ref else (None, None, 0)
    return entry


class Trace:
    """The latest events, oldest first, and the bytes that all events moved on each route."""

    def __init__(self) -> None:
        self._events: deque[tuple[str, str, str, int, Site]] = deque(maxlen=KEPT_EVENTS)
        self._bytes: dict[str, int] = {}
        self.logs: tuple[list[Any], ...] = ()  # of the profiles that are open

    def record(
        self, operation: str, engine: str, route: str, nbytes: int, site: Site, work: object,
        *refs: "Ref | None",
    ) -> None:  # fmt: skip
        """`refs` are the view that it writes, and then those that it reads."""
        self._events.append(event := (operation, engine, route, nbytes, site))
        self._bytes[route] = self._bytes.get(route, 0) + nbytes
        for log in self.logs:
            log.append(entry_of(event, work, refs))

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
