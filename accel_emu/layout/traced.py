"""Lets index arithmetic be written once for ints, arrays and the traced values of a kernel."""

from collections.abc import Callable
from typing import Any

import numpy as np

from accel_emu.errors import ArgumentError


def is_traced(value: Any) -> bool:
    return hasattr(value, "builder")


def widened(offset: Any) -> Any:
    """An integer in a type in which index arithmetic does not wrap."""
    if isinstance(offset, int):
        return offset
    if is_traced(offset):
        return offset.as_index() if hasattr(offset, "as_index") else offset
    array = np.asarray(offset)
    if array.dtype.kind not in "iu":
        raise ArgumentError(f"an offset must be an integer, not {array.dtype}")
    return array.astype(np.int64, copy=False)


def select(condition: Any, chosen: Any, otherwise: Any) -> Any:
    if is_traced(condition):
        return condition.select(chosen, otherwise)
    return np.where(condition, chosen, otherwise)


def refuse_where(is_bad: Any, error: Callable[..., Exception], *facts: Any) -> None:
    """Raises `error(*facts)`, with the facts as ints, for the first case that is bad.

    In a kernel that happens when a unit gets there.
    """
    if traced := [each for each in (is_bad, *facts) if is_traced(each)]:
        traced[0].builder.refuse_where(is_bad, error, *facts)
    elif isinstance(is_bad, bool):
        if is_bad:
            raise error(*facts)
    elif is_bad.any():
        bad, *spread = np.broadcast_arrays(is_bad, *facts)
        raise error(*(int(fact.flat[bad.argmax()]) for fact in spread))
