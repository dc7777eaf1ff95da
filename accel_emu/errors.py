"""The errors that the emulator raises. Each one names the line of the user's code."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

_PACKAGE = os.path.dirname(__file__) + os.sep
_MODULES = f"{__package__}.", "dataclasses", "functools", "contextlib"


class Site(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


_users_folders: list[str] = []  # inside the package


@lru_cache(maxsize=4096)
def _is_ours(file: str) -> bool:
    return file.startswith(_PACKAGE) and not file.startswith((*_users_folders,))


@contextmanager
def lines_of_workloads() -> Iterator[None]:
    """Events name the workloads' own lines, for the commands that have no user's code."""
    _users_folders.append(f"{_PACKAGE}workloads{os.sep}")
    _is_ours.cache_clear()
    try:
        yield
    finally:
        _users_folders.pop()
        _is_ours.cache_clear()


def user_site() -> Site:
    """The innermost line on the stack that lies outside this package."""
    frame = sys._getframe(2)  # the caller is in the package
    while _is_ours(file := frame.f_code.co_filename) and frame.f_back:
        frame = frame.f_back
    return tuple.__new__(Site, (file, frame.f_lineno))  # twice as fast as Site(...)


def _raising_site() -> Site:
    """As `user_site`, but also past the standard library's wrappers of this package's code."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_MODULES):
        frame = frame.f_back
    return Site(frame.f_code.co_filename, frame.f_lineno)


class EmulatorError(Exception):
    """The base of every error. `site` is the user's line; further facts are attributes."""

    def __init__(self, message: str, site: Site | None = None, **facts: Any) -> None:
        super().__init__(message)
        self.message = message
        self.site = site or _raising_site()
        self.__dict__.update(facts)

    def __str__(self) -> str:
        return f"{self.site}: {self.message}"


class MappingError(EmulatorError):
    """A mapping is malformed, or does not fit the data or the mapping that it is used with."""


class HardwareRuleError(EmulatorError):
    """The chip cannot do what the program asks."""


class CapacityError(HardwareRuleError):
    """One of the chip's memories is too small."""


class WrongEngineError(HardwareRuleError):
    """The operation was given an engine that cannot perform it."""


class ForeignTensorError(HardwareRuleError):
    """A tensor or an engine belongs to another context."""


class ReadOnlyError(HardwareRuleError):
    """The destination of a write is not mutable."""


class ShufflePatternError(HardwareRuleError):
    """A pattern does not name one source for each destination."""


class UndefinedValueError(EmulatorError):
    """A cell that holds no value reached the host or an address."""


class OutOfBoundsError(EmulatorError):
    """An index lies outside what it indexes."""


class DivisionByZeroError(EmulatorError, ZeroDivisionError):
    """A kernel divided an integer by zero."""


class KernelError(EmulatorError):
    """A kernel cannot be compiled."""


class KernelAssertionError(EmulatorError, AssertionError):
    """An `assert` in a kernel failed."""


class RaceError(EmulatorError):
    """What a kernel does may depend on timing. `earlier` and `later` are the two sides."""


class BarrierError(RaceError, HardwareRuleError):
    """A barrier is used in a way that its phases do not allow."""


class DeadlockError(EmulatorError):
    """A kernel waits for something that can never happen. `waiters` says who waits for what."""


class RankMismatchError(EmulatorError):
    """The ranks of an MPI job do different things. `steps` has each one's, with its line."""


class ArgumentError(EmulatorError, ValueError):
    """An argument has the wrong kind or value, whatever the hardware."""


class BackendError(EmulatorError):
    """The machine that runs the emulator cannot do the work."""


class OutOfMemoryError(BackendError, MemoryError):
    """The host or the GPU has too little memory for a tensor that the chip could hold."""
