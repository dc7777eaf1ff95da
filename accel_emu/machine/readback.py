"""Brings cells to the host."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np

from accel_emu.errors import ArgumentError
from accel_emu.ir.program import Program
from accel_emu.layout import dtypes, regions
from accel_emu.layout.dtypes import BITS, Array
from accel_emu.layout.expression import Axis
from accel_emu.layout.plan import Plan, plan_by_axes
from accel_emu.machine.holes import Holes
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


def download(source: Ref, plan: Plan, size: int, holes: Holes) -> Array:
    """A flat array that a plan fills. Its holes, and the cells that it skips, hold poison."""
    dtype, backend = source.storage.dtype, source.storage.machine.backend
    buffer = backend.allocate(size * dtype.itemsize)
    reads, operands = addressed(plan, [source])
    backend.map(reads, Program((8 * dtype.itemsize, BITS[dtype])), [(buffer, 0), *operands])
    array = backend.to_host(buffer).view(dtype)
    source.storage.machine.faults.raise_first()
    for box in (*_gaps(plan, size), *(box for box, _ in holes)):
        regions.view(array, box)[...] = dtypes.poison(dtype)
    return array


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
    size, holes = math.prod(sizes), source.holes(plan)
    values = download(source, plan, size, holes)
    undefined = ~defined_mask(size, regions.boxes(plan.nests, 0), holes)
    return np.ma.MaskedArray(values.reshape(sizes), undefined.reshape(sizes))
