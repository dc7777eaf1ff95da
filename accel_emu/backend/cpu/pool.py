"""Host memory. Large blocks are reused, since faulting fresh pages in halves a copy's speed."""

import contextlib
import os
from functools import cache
from pathlib import Path

import numpy as np

from accel_emu.errors import OutOfMemoryError
from accel_emu.layout.dtypes import Array

_POOLED_FROM = 1 << 18
_MOST_IDLE = 1 << 30
_PAGE = 4096

_idle: list[Array] = []  # oldest first; list operations are atomic, so `__del__` needs no lock


@cache
def capacity() -> int:
    """The bytes of memory that this process can have at most."""
    limits = [2**63]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


class _Lease:
    """The base of every view of a block. The block is reused when the last view has gone."""

    def __init__(self, block: Array, nbytes: int) -> None:
        self._block = block
        start = block.ctypes.data + -block.ctypes.data % _PAGE
        self.__array_interface__ = {
            "data": (start, False), "shape": (nbytes,), "typestr": "|u1", "version": 3
        }  # fmt: skip

    def __del__(self, idle: list[Array] = _idle, most: int = _MOST_IDLE) -> None:
        idle.append(self._block)
        try:
            while sum(block.nbytes for block in idle) > most:
                idle.pop(0)
        except IndexError:
            pass  # another thread emptied it


def _take(nbytes: int) -> Array | None:
    """An idle block that fits. Failing that, frees as much as a new block will take."""
    blocks = []
    with contextlib.suppress(IndexError):
        while True:
            blocks.append(_idle.pop())
    found = next((b for b in blocks if nbytes <= b.nbytes <= nbytes * 9 // 8), None)
    if found is None:
        # Idle blocks up to the size of the new one may stay: a loop reuses several sizes.
        while sum(block.nbytes for block in blocks) > 4 * nbytes + (64 << 20):
            blocks.pop()
    _idle.extend(block for block in reversed(blocks) if block is not found)
    return found


def allocate(nbytes: int) -> Array:
    if nbytes < _POOLED_FROM:
        return np.empty(nbytes, np.uint8)
    block = _take(nbytes + _PAGE)
    if block is None and nbytes <= capacity():
        with contextlib.suppress(MemoryError):
            block = np.empty(nbytes + _PAGE, np.uint8)
    if block is None:
        _idle.clear()
        raise OutOfMemoryError(
            f"the host cannot allocate {nbytes:,} bytes (it has {capacity():,} in all); "
            "use a smaller tensor, or free others"
        )
    return np.asarray(_Lease(block, nbytes))
