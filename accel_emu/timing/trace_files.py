"""A timeline in the Trace Event Format: a process for each chip, a thread for each engine."""

import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

from accel_emu.errors import ArgumentError
from accel_emu.timing.timeline import ENGINES, TimedEvent

_THREADS = (*ENGINES, "cube")


def _ids(chip: int, engine: str) -> dict[str, int]:
    """Viewers reserve 0, and want a thread's number to be its own across processes."""
    return {"pid": chip + 1, "tid": 1 + chip * len(_THREADS) + _THREADS.index(engine)}


def _records(
    events: Sequence[TimedEvent], critical: set[TimedEvent], clock_hz: float
) -> Iterator[dict[str, Any]]:
    for chip, engine in sorted({(event.chip, event.engine) for event in events}):
        for kind, name in (("process_name", f"chip {chip} (estimate)"), ("thread_name", engine)):
            yield {"ph": "M", "name": kind, **_ids(chip, engine), "args": {"name": name}}
    for event in sorted(events, key=lambda event: event.start):
        start, length = (cycles * 1e6 / clock_hz for cycles in (event.start, event.cycles))
        facts = {"line": str(event.site), "bytes": event.nbytes, "estimated cycles": event.cycles}
        yield {
            "ph": "X", "name": event.operation, "cat": event.route, "ts": start, "dur": length,
            **_ids(event.chip, event.engine), "args": facts | {"critical": event in critical},
        }  # fmt: skip


def save(
    events: Sequence[TimedEvent], path: Sequence[TimedEvent], clock_hz: float,
    file: str | os.PathLike[str],
) -> None:  # fmt: skip
    records = ",\n".join(map(json.dumps, _records(events, set(path), clock_hz)))
    try:
        with open(file, "w", encoding="ascii") as out:
            out.write(f'{{"displayTimeUnit": "ns", "traceEvents": [\n{records}\n]}}\n')
    except OSError as error:
        raise ArgumentError(f"cannot write {file}: {error.strerror}") from None
