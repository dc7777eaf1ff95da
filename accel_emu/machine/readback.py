"""Brings cells to the host."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np

from accel_emu.backend.select import select
from accel_emu.errors import ArgumentError, user_site
from accel_emu.ir.program import Program
from accel_emu.layout import dtypes, regions
from accel_emu.layout.dtypes import BITS, Array
from accel_emu.layout.expression import Axis
from accel_emu.layout.plan import Plan, plan_by_axes
from accel_emu.machine.holes import Holes
from accel_emu.machine.ranks import moves
from accel_emu.machine.shape import Shape
from accel_emu.machine.storage import Ref, addressed


class _Local(threading.local):
    function: str | None = None  # the replayed function that this thread is in


_local = _Local()


@contextmanager
def forbidden(function: str) -> Iterator[None]:
    outer, _local.function = _local.function, function
    try:
        yield
    finally:
        _local.function = outer


def is_forbidden() -> bool:
    return _local.function is not None


def check_allowed(operation: str) -> None:
    if _local.function:
        raise ArgumentError(
            f"{operation} cannot be used inside {_local.function}, whose Python a replay does not "
            "run; return the tensor, and look at it afterwards"
        )


@lru_cache(maxsize=1024)
def _gaps(plan: Plan, size: int) -> list[regions.Box]:
    if plan.cells == size:
        return []
    return regions.subtract([regions.interval(0, size)], regions.boxes(plan.nests, 0))


def _poisoned(array: Array, plan: Plan, holes: Holes) -> Array:
    for box in (*_gaps(plan, len(array)), *(box for box, _ in holes)):
        regions.view(array, box)[...] = dtypes.poison(array.dtype)
    return array


def download(source: Ref, plan: Plan, size: int, holes: Holes) -> Array:
    """A flat array that a plan fills. Its holes, and the cells that it skips, hold poison."""
    dtype, backend = source.storage.dtype, source.storage.machine.backend
    buffer = backend.allocate(size * dtype.itemsize)
    reads, operands = addressed(plan, [source])
    backend.map(reads, Program((8 * dtype.itemsize, BITS[dtype])), [(buffer, 0), *operands])
    array = backend.to_host(buffer).view(dtype)
    source.storage.machine.faults.raise_first()
    return _poisoned(array, plan, holes)


class Download:
    """From the chips of every rank, to every rank or to a root. Its `holes` are known first."""

    def __init__(self, source: Ref, plan: Plan, operation: str, root: int | None = None) -> None:
        self._source, self._plan, self._root = source, plan, root
        ranks = source.storage.machine.ranks
        self._across = ranks and moves.to_hosts(ranks, source, plan, operation, root, user_site())
        self.holes = self._across.holes if self._across else source.holes(plan)

    def array(self, size: int) -> Array:
        """Empty on a rank that is not the root."""
        if not self._across:
            return download(self._source, self._plan, size, self.holes)
        storage, host = self._source.storage, select("cpu")
        is_here = self._root in (None, self._across.rank)
        buffer = host.allocate(size * storage.dtype.itemsize * is_here)
        self._across.download(buffer, size, self._root)
        storage.machine.faults.raise_first()
        array = host.to_host(buffer).view(storage.dtype)
        return _poisoned(array, self._plan, self.holes) if is_here else array


def defined_mask(
    size: int, live: list[regions.Box] | tuple[regions.Box, ...], holes: Holes
) -> Array:
    mask = np.zeros(size, bool)
    for box in live:
        regions.view(mask, box)[...] = True
    for box, _ in holes:
        regions.view(mask, box)[...] = False
    return mask


@lru_cache(maxsize=1024)
def _by_axes(shape: Shape, axes: tuple[Axis, ...]) -> tuple[Plan, tuple[int, ...]]:
    return plan_by_axes(shape.digits, axes)


def ordered(axes: tuple[str, ...], order: tuple[str, ...]) -> tuple[str, ...]:
    if order and sorted(map(str, order)) != sorted(axes):
        raise ArgumentError(f"peek takes each of {', '.join(axes)} once, or none, not {order}")
    return order or axes


def peek(source: Ref, order: tuple[str, ...]) -> "np.ma.MaskedArray[Any, Any]":
    check_allowed("peek")
    axes = {axis.name: axis for axis in source.shape.axes}
    plan, sizes = _by_axes(source.shape, tuple(axes[name] for name in ordered(tuple(axes), order)))
    size, found = math.prod(sizes), Download(source, plan, "peek")
    values = found.array(size)
    undefined = ~defined_mask(size, regions.boxes(plan.nests, 0), found.holes)
    return np.ma.MaskedArray(values.reshape(sizes), undefined.reshape(sizes))
