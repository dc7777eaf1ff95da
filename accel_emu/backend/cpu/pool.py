"""Host memory. Large blocks are reused, since faulting fresh pages in halves a copy's speed."""

import contextlib
import ctypes
from typing import Any

import numpy as np

from accel_emu.backend.host_memory import capacity, too_large
from accel_emu.layout.dtypes import Array

_POOLED_FROM = 1 << 18
_MOST_IDLE = 1 << 30
_PAGE = 4096
# ctypes tells a small array's address several times faster than NumPy does.
_SMALL = [max(32, 1 << power) for power in range(15)]
_SMALL_TYPES = [ctypes.c_char * size for size in _SMALL]

_idle: list[Array] = []  # oldest first; list operations are atomic, so `__del__` needs no lock


class _Lease:
    """The base of every view of a block. The block is reused when the last view has gone."""

    def __init__(self, block: Array, nbytes: int) -> None:
        self._block = block
        start = block.ctypes.data + -block.ctypes.data % _PAGE
        self.__array_interface__ = {
            "data": (start, False), "shape": (nbytes,), "typestr": "|u1", "version": 3
        }  # fmt: skip

    def __del__(self, idle: list[Array] = _idle, most: int = _MOST_IDLE) -> None:
        if not hasattr(self, "_block"):  # Ctrl-C came before `__init__`
            return
        idle.append(self._block)
        try:
            while sum(block.nbytes for block in idle) > most:
                idle.pop(0)
        except IndexError:
            pass  # another thread emptied it


def _take(nbytes: int) -> Array | None:
    """An idle block that fits. Failing that, frees the oldest to make room for a new one."""
    blocks = []
    with contextlib.suppress(IndexError):
        while True:
            blocks.append(_idle.pop())
    found = next((b for b in blocks if nbytes <= b.nbytes <= nbytes * 9 // 8), None)
    if found is None:
        # Some may stay, since a loop reuses several sizes.
        while sum(block.nbytes for block in blocks) > 4 * nbytes + (64 << 20):
            blocks.pop()
    _idle.extend(block for block in reversed(blocks) if block is not found)
    return found


def allocate(nbytes: int) -> tuple[Any, int]:
    """Memory with the buffer protocol, padded to 16 bytes, and its address."""
    if nbytes <= _SMALL[-1]:
        small = _SMALL_TYPES[(nbytes - 1).bit_length()]()
        return small, ctypes.addressof(small)
    nbytes += -nbytes % 16
    memory = np.empty(nbytes, np.uint8) if nbytes < _POOLED_FROM else _lease(nbytes)
    return memory, memory.ctypes.data


def _lease(nbytes: int) -> Array:
    block = _take(nbytes + _PAGE)
    if block is None and nbytes <= capacity():
        with contextlib.suppress(MemoryError):
            block = np.empty(nbytes + _PAGE, np.uint8)
    if block is None:
        _idle.clear()
        raise too_large(nbytes)
    return np.asarray(_Lease(block, nbytes))
