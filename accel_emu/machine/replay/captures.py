"""What a function reaches without its arguments: closures, globals and defaults."""

from collections.abc import Callable, Iterator
from functools import partial
from types import CellType, CodeType, FunctionType
from typing import Any, TypeAlias

from accel_emu.machine.replay import arguments
from accel_emu.machine.tensor import OnDevice

Reader: TypeAlias = Callable[[], Any]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, CodeType) else ()


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned
        return None


def _own_readers(function: Any) -> Iterator[Reader]:
    if isinstance(function, partial):
        yield from (partial(getattr, function, name) for name in ("func", "args", "keywords"))
    elif isinstance(function := getattr(function, "__func__", function), FunctionType):
        yield from (partial(getattr, function, f"__{kind}defaults__") for kind in ("", "kw"))
        yield from (partial(_contents, cell) for cell in function.__closure__ or ())
        yield from (partial(function.__globals__.get, n) for n in {*_names(function.__code__)})


def _holds_tensors(read: Reader) -> bool:
    arguments.flatten(read(), tensors := list[OnDevice](), [])
    return bool(tensors)


class Captures:
    """Those of a function, and of the functions of its module that it names."""

    def __init__(self, body: Callable[..., Any]) -> None:
        functions, readers = [body], list[Reader]()
        module = getattr(body, "func", body).__module__
        for function in functions:  # which grows
            for read in _own_readers(function):
                readers.append(read)
                found = getattr(read(), "__wrapped__", None) if callable(read()) else None
                found = found or read()
                is_near = isinstance(found, FunctionType) and found.__module__ == module
                functions += [found] if is_near and found not in functions else []
        self._holders = [*filter(_holds_tensors, readers)]
        self._scalars = [read for read in readers if isinstance(read(), int | float | str)]

    def flatten(self, tensors: list[OnDevice]) -> tuple[Any, ...]:
        """Adds the tensors, and gives where they lie and the integers beside them."""
        numbers: list[int] = []
        rests = [arguments.flatten(read(), tensors, numbers) for read in self._holders]
        return *map(arguments.outline, rests), *numbers

    def scalars(self) -> list[tuple[Reader, Any]]:
        return [(read, read()) for read in self._scalars]


def is_unchanged(read: Reader, value: Any) -> bool:
    return (now := read()) is value or (type(now) is type(value) and repr(now) == repr(value))
