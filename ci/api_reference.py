"""Prints docs/api.md, from the public names' signatures and docstrings. `make format` runs it."""

import enum
import inspect
from collections.abc import Iterator
from functools import cached_property
from types import ModuleType
from typing import Any

import accel_emu as ae
from accel_emu import cube

HEAD = """# API reference

Every public name, with the start of its docstring. `ci/api_reference.py` writes this page.
The other pages give the rules. [Cube kernels](cubes.md) describes the maths and plane functions."""
MADE_BY_CALLS = {"Context", "HostTensor", "Llama", "Checkpoint", "Matrix", "Array", "Vector"}
# These serve the package's other layers.
INTERNAL = {
    "held", "use", "check_owns", "rank_count", "run_time_fields", "memory", "builder", "origins",
    "note", "check_aligned", "position", "ready", "number", "place", "space", "lanes", "cells",
    "is_packed", "as_index", "as_matrices", "as_stages", "source", "slots", "lanes_at",
    "record", "extend", "digits", "with_digits", "test", "boundary",
}  # fmt: skip
REFUSED = {"DmTensorView": {"memset"}, "DmTensorViewMut": {"slice_tile"}}


def summary(value: Any) -> str:
    text = inspect.cleandoc(getattr(value, "__doc__", None) or "").partition("\n\n")[0]
    is_generated = text.startswith((f"{getattr(value, '__name__', '')}(", "Alias for field"))
    return "" if is_generated else " ".join(text.split()).replace("|", "\\|")


def call(name: str, function: Any) -> str:
    def short(each: inspect.Parameter) -> inspect.Parameter:
        is_plain = each.default is each.empty or isinstance(each.default, int | float | str | None)
        return each.replace(annotation=each.empty, default=each.default if is_plain else ...)

    given = inspect.signature(function).parameters.values()
    shown = inspect.Signature([short(each) for each in given if each.name not in ("self", "cls")])
    return f"`{name}{shown}`".replace("=Ellipsis", "=...")


def is_ours(value: Any) -> bool:
    return (getattr(value, "__module__", None) or "").startswith("accel_emu")


def table(rows: list[tuple[str, str]]) -> str:
    lines = [f"| {name} | {text} |" for name, text in rows if text]
    bare = ", ".join(name for name, text in rows if not text)
    return "\n\n".join(
        filter(None, ["\n".join(["| | |", "|---|---|", *lines] * bool(lines)), bare])
    )


def member(name: str, value: Any) -> tuple[str, str]:
    value = getattr(value, "__func__", value)
    if inspect.isfunction(value) or (inspect.isclass(value) and is_ours(value)):
        return call(name, value), summary(value)
    return f"`{name}`", summary(value) if isinstance(value, property | cached_property) else ""


def of_class(name: str, kind: type, seen: dict[tuple[type, str], str]) -> Iterator[str]:
    """A member that an earlier class has too is only named."""
    yield f"### `{name}`"
    yield call(name, kind) if name in MADE_BY_CALLS else ""
    yield summary(kind)
    hidden = set() if kind is ae.ChipSpec else INTERNAL | REFUSED.get(name, set())
    rows, shared, names = [], list[str](), set[str]()
    for base in filter(is_ours, kind.__mro__):
        members = dict.fromkeys(vars(base).get("__annotations__", ())) | vars(base)
        for each, value in members.items():
            if not each.startswith("_") and each not in names | hidden:
                names.add(each)
                if seen.setdefault((base, each), name) == name:
                    rows.append(member(each, value))
                else:
                    shared.append(f"`{each}`")
    yield table(rows)
    yield f"As above: {', '.join(shared)}" * bool(shared)


def of_module(module: ModuleType) -> Iterator[str]:
    yield f"## `{module.__name__}`"
    own = (
        name for name, x in vars(module).items() if getattr(x, "__module__", 0) == module.__name__
    )
    names = getattr(module, "__all__", None) or [name for name in own if not name.startswith("_")]
    rows, classes, seen = [], {}, dict[tuple[type, str], str]()
    for name in sorted(names):
        if not inspect.isclass(value := getattr(module, name)) or not is_ours(value):
            rows.append(member(name, value))
        elif issubclass(value, enum.Enum):
            rows.append((f"`{name}`", ", ".join(f"`{each}`" for each in value.__members__)))
        elif issubclass(value, Exception):
            rows.append((f"`{name}`", summary(value)))
        else:
            classes[name] = value
    yield table(rows)
    for name, kind in classes.items():
        yield from of_class(name, kind, seen)


if __name__ == "__main__":
    parts = (part for each in (ae, ae.workloads, cube, cube.cmma) for part in of_module(each))
    print(HEAD, *filter(None, parts), sep="\n\n")
