"""How much memory the host has."""

import contextlib
import os
from functools import cache
from pathlib import Path

from accel_emu.errors import OutOfMemoryError


@cache
def capacity() -> int:
    """The bytes of memory that this process can have at most."""
    limits = [2**63]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def too_large(nbytes: int) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"the host cannot allocate {nbytes:,} bytes (it has {capacity():,} in all); "
        "use a smaller tensor, or free others"
    )


def check_fits(nbytes: int) -> None:
    if nbytes > capacity():
        raise too_large(nbytes)
