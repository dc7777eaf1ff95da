"""Takes the tensors and integers out of a call's arguments or its result, and puts them back."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from accel_emu.layout.symbols import Symbol
from accel_emu.machine.machine import Machine
from accel_emu.machine.tensor import OnDevice

_TENSOR, _NUMBER, _CONTEXT = "tensor", "number", "context"


def flatten(value: Any, tensors: list[OnDevice], numbers: list[int]) -> Any:
    """The rest of the value, which is hashable if its other members are."""
    kind = type(value)
    if isinstance(value, OnDevice):
        tensors.append(value)
        return _TENSOR
    if kind is int or kind is Symbol or isinstance(value, np.integer):
        numbers.append(value if kind is Symbol else int(value))
        return _NUMBER
    if kind is list or kind is tuple or hasattr(kind, "_make"):
        return kind, None, tuple([flatten(each, tensors, numbers) for each in value])
    if kind is dict:
        return kind, (*value,), tuple([flatten(each, tensors, numbers) for each in value.values()])
    if isinstance(value, Machine):
        return _CONTEXT
    # The text tells -0.0 from 0.0.
    return (kind, repr(value) if isinstance(value, float) else None), value


def rebuild(
    rest: Any, machine: Machine, tensors: Iterator[OnDevice], numbers: Iterator[int]
) -> Any:
    if rest is _TENSOR or rest is _NUMBER:
        return next(tensors if rest is _TENSOR else numbers)
    if rest is _CONTEXT or len(rest) == 2:
        return machine if rest is _CONTEXT else rest[1]
    kind, keys, members = rest
    built = [rebuild(each, machine, tensors, numbers) for each in members]
    return (
        dict(zip(keys, built, strict=True)) if kind is dict else getattr(kind, "_make", kind)(built)
    )


def others(rest: Any) -> Iterator[Any]:
    """The members that are neither tensors nor integers."""
    if not isinstance(rest, str):
        yield from [rest[1]] if len(rest) == 2 else (x for each in rest[2] for x in others(each))


def outline(rest: Any) -> Any:
    """Where the tensors and integers lie, without the other members."""
    if isinstance(rest, str) or len(rest) == 2:
        return rest if isinstance(rest, str) else None
    return *rest[:2], *map(outline, rest[2])
