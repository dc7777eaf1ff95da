"""The memory of one running cube, and Python's answers to the code that runs in it."""

import ctypes
import mmap
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from accel_emu.backend.cpu.cubes.records import ENTRY, HEADER, Request
from accel_emu.errors import CapacityError
from accel_emu.ir.cube_nodes import CubeKernel
from accel_emu.layout.dtypes import Array

_LEAST_BYTES, _MOST_SPARE_BYTES = 1 << 16, 1 << 24
_MOST_COPIES = 1 << 20


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


_FUNCTIONS = {
    "release": _address(ctypes.pythonapi.PyEval_SaveThread),
    "acquire": _address(ctypes.pythonapi.PyEval_RestoreThread),
    "invoke": _address(ctypes.pythonapi.PyObject_CallNoArgs),
    "move": _address(ctypes.memmove),
    "clear": _address(ctypes.memset),
}


class Workspace:
    kernel: CubeKernel  # the one that is running
    on_finding: Callable[[], None]  # under the checker
    is_quiet = False

    def __init__(self, nbytes: int) -> None:
        self.nbytes = max(nbytes, _LEAST_BYTES)
        # Whole pages, which cost nothing until they are touched.
        self.memory = np.frombuffer(mmap.mmap(-1, self.nbytes, access=mmap.ACCESS_COPY), np.uint8)
        self.address: int = self.memory.ctypes.data
        self.header: Any = np.ndarray((), HEADER, self.memory)
        self.words = self.memory[: HEADER.itemsize].data.cast("q")
        self.own_control = self.header["next"].ctypes.data
        self._entries: list[Array] = []
        self._host: Callable[[], None] = partial(Workspace._answer, weakref.proxy(self))
        for name, address in {**_FUNCTIONS, "host": id(self._host)}.items():
            self.header[name] = address

    def _answer(self) -> None:
        request = self.header["request"]
        if request == Request.FINDING:
            self.on_finding()
        elif request == Request.PRINT and not self.is_quiet:
            text = self.kernel.texts[self.header["number"]]
            words = (ctypes.c_uint64 * text.values).from_address(int(self.header["facts"][0]))
            sys.stdout.write(text.render(list(words)))
        elif request == Request.ENTRIES:
            self._add_entries()

    def _add_entries(self) -> None:
        count = sum(map(len, self._entries))
        if count >= _MOST_COPIES:
            raise CapacityError(
                f"a cube of {self.kernel.name} has {count:,} copies in flight; wait for some",
                needed=count + 1,
                capacity=count,
            )
        entries = np.zeros(max(count, 64), ENTRY)
        self.header["free"] = first = entries.ctypes.data
        entries["next"][:-1] = first + ENTRY.itemsize * np.arange(1, len(entries))
        self._entries.append(entries)


_spare: list[Workspace] = []


def take(nbytes: int) -> Workspace:
    try:
        workspace = _spare.pop()
    except IndexError:
        return Workspace(nbytes)
    return workspace if workspace.nbytes >= nbytes else Workspace(nbytes)


def give_back(workspace: Workspace) -> None:
    """Only one whose cubes all finished, since then no copy is left in it."""
    if workspace.nbytes <= _MOST_SPARE_BYTES and len(_spare) < 64:
        _spare.append(workspace)
