"""A Python function as the tracer reads it: its syntax, and the names that it can see."""

import ast
import contextlib
import inspect
from collections.abc import Callable
from functools import cached_property, lru_cache, update_wrapper
from types import CodeType, FunctionType, MethodType
from typing import Any

from accel_emu.errors import KernelError, Site

Definition = ast.FunctionDef | ast.Lambda


@lru_cache(maxsize=16)
def _lambdas_in(text: str) -> list[ast.Lambda]:
    return [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Lambda)]


class Source:
    """The text is taken at once, since the file may be edited before the first launch."""

    def __init__(self, python: FunctionType) -> None:
        self.code: CodeType = python.__code__
        self.file = self.code.co_filename
        try:
            self._lines = inspect.findsource(python)[0]
        except OSError:
            self._lines = []

    def quote(self, line: int) -> str:
        return "".join(self._lines[line - 1 : line]).strip()

    @cached_property
    def definition(self) -> Definition:
        code, first = self.code, self.code.co_firstlineno
        found = self._lambdas() if code.co_name == "<lambda>" else self._functions()
        if not found:
            raise KernelError(
                f"the source of {code.co_name} cannot be read; define it with `def` in a file or "
                "a notebook, not in a string or a bare prompt",
                Site(self.file, first),
            )
        return found[0]

    def _functions(self) -> list[Definition]:
        first = self.code.co_firstlineno
        if not (lines := self._lines[first - 1 :]):
            return []
        # Wrapping an indented block keeps its strings as they are, which dedenting would not.
        is_nested = lines[0][:1].isspace()
        tree = ast.parse("if 1:\n" * is_nested + "".join(inspect.getblock(lines)))
        ast.increment_lineno(tree, first - 1 - is_nested)
        name = self.code.co_name
        return [x for x in ast.walk(tree) if isinstance(x, ast.FunctionDef) and x.name == name]

    def _lambdas(self) -> list[Definition]:
        """Those whose bodies hold all of this one's instructions, innermost first."""
        spans = [((a, c), (b, d)) for a, b, c, d in self.code.co_positions() if a and b and d]
        found: list[Definition] = [
            node
            for node in _lambdas_in("".join(self._lines))
            if node.lineno == self.code.co_firstlineno
            and all(
                (node.lineno, node.col_offset) <= start
                and end <= (node.end_lineno, node.end_col_offset)
                for start, end in spans
            )
        ]
        return found[::-1]


class Function:
    """A helper for kernels. Each call is inlined. Outside a kernel it is plain Python."""

    def __init__(self, python: Callable[..., Any]) -> None:
        if not isinstance(python, FunctionType):
            raise KernelError(f"only a Python function can be compiled, not {python!r}")
        update_wrapper(self, python)
        self.python, self._source = python, Source(python)

    @property
    def source(self) -> Source:
        if self._source.code is not self.python.__code__:  # a notebook's autoreload replaces it
            self._source = Source(self.python)
        return self._source

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.python(*arguments, **options)

    def __get__(self, owner: Any, kind: Any = None) -> Any:
        return self if owner is None else MethodType(self, owner)


def annotation_of(python: FunctionType, annotation: Any) -> Any:
    """Under `from __future__ import annotations` each is its own text."""
    with contextlib.suppress(Exception):  # it may name what only a type checker imports
        return eval(annotation, python.__globals__) if isinstance(annotation, str) else annotation
    return annotation
