"""Lets a tool collect findings where a program would get the first as an error."""

import os
import pickle
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from accel_emu.errors import EmulatorError, UndefinedValueError


class _Collection:
    """A forked child inherits it, and hands what it finds back through the file."""

    def __init__(self, from_children: IO[bytes]) -> None:
        self.found: dict[Any, EmulatorError] = {}
        self._owner, self._from_children = os.getpid(), from_children

    def keep(self, error: EmulatorError) -> None:
        sites = frozenset([error.site, getattr(error, "other_site", None)])
        key = type(error), getattr(error, "hazard", None), sites
        if key not in self.found and os.getpid() != self._owner:
            os.write(self._from_children.fileno(), pickle.dumps(error))
        self.found.setdefault(key, error)

    def hear_children(self) -> None:
        if os.getpid() == self._owner:
            self._from_children.seek(0)
            with suppress(EOFError):
                while True:
                    self.keep(pickle.load(self._from_children))


_collections: list[_Collection] = []


def is_collecting() -> bool:
    return bool(_collections)


def add(error: EmulatorError) -> None:
    """Raises it, or keeps it if nothing like it has been seen at those lines."""
    if not _collections:
        raise error
    _collections[-1].keep(error)


def _explains(race: Any, undefined: Any) -> bool:
    """Whether the read that found nothing written races with a write."""
    return (
        race.hazard == "race"
        and isinstance(undefined, UndefinedValueError)
        and race.buffer in (vars(undefined)["buffer"] or "")
        and any(
            x.site == vars(undefined)["origin"] and not x.writes for x in (race.earlier, race.later)
        )
    )


@contextmanager
def in_order() -> Iterator[Callable[[EmulatorError], None]]:
    """Gives `add` for one launch. A read of memory that nothing wrote holds back what follows.

    Another unit may yet write that memory, and then the fault is the race between the two.
    """
    seen: list[EmulatorError] = []

    def unexplained() -> list[EmulatorError]:
        return [each for each in seen if not any(_explains(race, each) for race in seen)]

    def on_finding(error: EmulatorError) -> None:
        seen.append(error)
        if not _collections and not isinstance(first := unexplained()[0], UndefinedValueError):
            raise first

    try:
        yield on_finding
    except EmulatorError as error:
        # A fault or a deadlock may only have followed from those. It counts even if it is caught.
        for each in unexplained():
            add(each)
        if _collections:
            add(error)
        raise
    except KeyboardInterrupt:
        for each in unexplained() if _collections else ():
            add(each)
        raise
    for each in unexplained():
        add(each)


@contextmanager
def collecting() -> Iterator[dict[Any, EmulatorError]]:
    """Meanwhile every new context, in any thread or fork, runs on the CPU with checks on."""
    with tempfile.TemporaryFile() as from_children:
        _collections.append(collection := _Collection(from_children))
        try:
            yield collection.found
        finally:
            _collections.pop()
            collection.hear_children()
