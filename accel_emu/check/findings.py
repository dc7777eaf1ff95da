"""Lets a tool collect findings where a program would get the first as an error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from accel_emu.errors import EmulatorError, UndefinedValueError

_collected: list[dict[Any, EmulatorError]] = []


def is_collecting() -> bool:
    return bool(_collected)


def add(error: EmulatorError) -> None:
    """Raises it, or keeps it if nothing like it has been seen at those lines."""
    if not _collected:
        raise error
    sites = {error.site, getattr(error, "other_site", None)}
    _collected[-1].setdefault(
        (type(error), getattr(error, "hazard", None), frozenset(sites)), error
    )


@contextmanager
def in_order() -> Iterator[Callable[[EmulatorError], None]]:
    """Gives `add` for one launch. A read of memory that nothing wrote is held back to the end.

    Another unit may yet write that memory, and then the fault is the race between the two.
    """
    held: list[EmulatorError] = []

    def release() -> None:
        waiting, held[:] = list(held), []
        for each in waiting:
            add(each)

    def on_finding(error: EmulatorError) -> None:
        if isinstance(error, UndefinedValueError):
            return held.append(error)
        if vars(error)["hazard"] == "race":
            held[:] = [each for each in held if vars(each)["origin"] != vars(error)["other_site"]]
        release()
        add(error)

    try:
        yield on_finding
    except EmulatorError:
        release()  # a fault or a deadlock may only have followed from it
        raise
    release()


@contextmanager
def collecting() -> Iterator[dict[Any, EmulatorError]]:
    """Meanwhile every new context, in any thread, runs on the CPU with checks on."""
    _collected.append({})
    try:
        yield _collected[-1]
    finally:
        _collected.pop()
