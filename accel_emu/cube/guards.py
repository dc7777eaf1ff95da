"""What a trace read from the Python around it. If any of it changes, the kernel is traced again."""

import dataclasses
import enum
import sys
from collections.abc import Callable, Collection, Hashable
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import numpy as np

MISSING = object()
_ATOMS = frozenset([int, bool, str, bytes, type(None), range])


def freeze(value: Any) -> Hashable:
    """A snapshot that equals another only if a kernel could not tell the values apart.

    An object with attributes stands for itself, since each one that is read has its own guard.
    """
    kind: Any = type(value)
    if kind in _ATOMS:
        return kind, value
    if isinstance(value, np.ndarray | np.generic):
        return kind, value.dtype, value.shape, value.tobytes()
    if isinstance(value, float):
        return kind, value.hex()
    if isinstance(value, tuple | list):
        return kind, *map(freeze, value)
    if isinstance(value, dict):
        return kind, *map(freeze, value.items())
    if isinstance(value, set | frozenset):
        return kind, frozenset(map(freeze, value))
    if isinstance(value, np.dtype | enum.Enum | type):
        return kind, value
    if dataclasses.is_dataclass(value):
        fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
        return kind, freeze(getattr(value, "__dict__", {}) | fields)
    if isinstance(value, MethodType | BuiltinMethodType):
        return value
    if isinstance(value, FunctionType) and value.__name__ == "<lambda>":
        cells = [cell_value(cell) for cell in value.__closure__ or ()]
        return value.__code__, id(value.__globals__), freeze([value.__defaults__, *cells])
    return _Identity(value)


class _Identity:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def cell_value(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _can_change(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_can_change, value))
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return is_record or isinstance(value, list | dict | set | np.ndarray)


class Guards:
    def __init__(self) -> None:
        self._reads: dict[Hashable, tuple[Callable[..., Any], tuple[Any, ...], Any, Hashable]] = {}
        self._watched: dict[int, Any] = {}

    def read(self, function: Callable[..., Any], *arguments: Any) -> Any:
        value, key = function(*arguments), (function, *map(id, arguments))
        # A value that can change in place is never taken for the same by identity.
        same = self if _can_change(value) else value
        self._reads[key] = function, arguments, same, freeze(value)
        return value

    def watch(self, value: Any) -> None:
        """Guards all that Python may look at when it is handed a value, and runs its code."""
        kind, is_code = type(value), isinstance(value, type | FunctionType)
        if isinstance(value, tuple | list | dict):
            for each in value.values() if isinstance(value, dict) else value:
                self.watch(each)
        module = str((value if is_code else kind).__module__).partition(".")[0]
        if kind is not bytearray and (
            module in ("accel_emu", "numpy", "builtins") or id(value) in self._watched
        ):
            return
        self._watched[id(value)] = value
        if isinstance(value, FunctionType):
            names = [name for name in value.__code__.co_names if name in value.__globals__]
            self.watch([self.read(value.__globals__.get, name, MISSING) for name in names])
            self.watch([self.read(cell_value, cell) for cell in value.__closure__ or ()])
        elif module in sys.stdlib_module_names and module not in ("__main__", "types"):
            if isinstance(value, Collection) and not is_code:
                self.watch(self.read(tuple, value))
        elif is_code:
            members = [each for base in value.__mro__ for each in vars(base).values()]
            members += [
                each.default_factory for each in getattr(value, "__dataclass_fields__", {}).values()
            ]
            self.watch(
                [
                    x
                    for each in members
                    if isinstance(x := getattr(each, "fget", each), FunctionType)
                ]
            )
        else:
            self.watch([kind, self.read(getattr, value, "__dict__", None)])

    def hold(self) -> bool:
        try:
            for function, arguments, same, frozen in self._reads.values():
                if (now := function(*arguments)) is not same and freeze(now) != frozen:
                    return False
        except Exception:  # the new trace reports it, at its line
            return False
        return True
