"""`print` and f-strings. A unit sends its values' bits, and the host makes the text."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from accel_emu.cube.casts import bits_of
from accel_emu.cube.tracer import current
from accel_emu.cube.values import Scalar, Traced, Vector
from accel_emu.ir import cube_nodes
from accel_emu.layout.dtypes import DType, f32, f64, is_float


class _Field(NamedTuple):
    dtype: DType
    spec: str

    def render(self, bits: int) -> str:
        value = np.array(bits, f"u{self.dtype.itemsize}").view(self.dtype)[()]
        if self.dtype.kind == "b":
            return format(bool(value), self.spec)
        if not is_float(self.dtype):
            return format(int(value), self.spec)
        return (
            format(float(value), self.spec)
            if self.spec
            else str(value.astype(f64 if self.dtype == f64 else f32))
        )


@dataclass(eq=False)
class Formatted(Traced):
    """Text with values in it."""

    parts: tuple[str | tuple[Scalar, str], ...]


def parts_of(value: Any, spec: str = "") -> Iterator[str | tuple[Scalar, str]]:
    if isinstance(value, Formatted):
        yield from value.parts
    elif isinstance(value, Scalar):
        _Field(value.dtype, spec).render(0)  # a bad format is refused now
        yield value, spec
    elif isinstance(value, Vector | tuple | list) and any(
        isinstance(each, Traced) for each in value
    ):
        opening, closing = "()" if isinstance(value, tuple) else "[]"
        for number, item in enumerate(value):
            yield ", " if number else opening
            yield from parts_of(item, spec)
        yield closing
    else:
        yield format(value, spec)


def compose(
    parts: Iterable[str | tuple[Scalar, str]],
) -> tuple[Callable[[Sequence[int]], str], list[Scalar]]:
    """The function that makes the text from its values' bits, and those bits."""
    parts = list(parts)
    fields = [each if isinstance(each, str) else _Field(each[0].dtype, each[1]) for each in parts]
    words = [bits_of(each[0]) for each in parts if not isinstance(each, str)]

    def render(words: Sequence[int]) -> str:
        found = iter(words)
        return "".join(
            each if isinstance(each, str) else each.render(next(found)) for each in fields
        )

    return render, [Scalar(each, np.dtype(f"u{each.type.nbytes}")) for each in words]


def print_values(*values: Any, sep: str = " ", end: str = "\n", flush: bool = False) -> None:
    parts = [part for n, value in enumerate(values) for part in (sep * (n > 0), *parts_of(value))]
    b, (render, words) = current(), compose([*parts, "" + end])
    b.cube.texts.append(cube_nodes.Text(render, len(words)))
    b.emit(cube_nodes.Print(len(b.cube.texts) - 1, tuple(each.value.operand for each in words)))
