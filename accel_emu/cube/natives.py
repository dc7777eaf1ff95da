"""Calls to what is not kernel code: Python's built-ins, `math`, NumPy and plain functions."""

import builtins
import dataclasses
import enum
import math
import operator
import sys
from collections.abc import Callable
from functools import reduce
from types import BuiltinMethodType, MethodType, ModuleType
from typing import Any

import numpy as np

from accel_emu.cube import maths, printing
from accel_emu.cube.arithmetic import select
from accel_emu.cube.casts import cast, truth
from accel_emu.cube.guards import Guards
from accel_emu.cube.joins import is_run_time
from accel_emu.cube.loops import Numbered, Range, bounded
from accel_emu.cube.slices import Slice
from accel_emu.cube.tracer import tracing
from accel_emu.cube.values import Scalar, Traced, is_number
from accel_emu.errors import KernelError
from accel_emu.layout.dtypes import i32


def _spread(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *values: function(*(values[0] if len(values) == 1 else values))


def _to_integer(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: x if x.dtype.kind in "iu" else cast(function(x), i32)


def _keeping_nan(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, y: select(x != x, x, select(y != y, y, function(x, y)))


def _is_instance(value: Any, kinds: Any) -> bool:
    if isinstance(value, Scalar) and any(isinstance(each, kinds) for each in (0, 0.0, False)):
        raise KernelError(f"{value} is no Python number; look at its dtype")
    return isinstance(value, kinds)


def _range(*ends: Any) -> Range:
    return Range(0, *ends) if len(ends) == 1 else Range(*ends)


_SAME_NAMES = (
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "asin", "acos",
    "atan", "atan2", "sinh", "cosh", "tanh", "sqrt", "copysign", "erf", "fma",
)  # fmt: skip
# What these mean when an argument is known only at run time.
_OF_RUN_TIME: dict[Any, Callable[..., Any]] = {
    **{
        getattr(x, name): getattr(maths, name)
        for x in (math, np)
        for name in _SAME_NAMES
        if hasattr(x, name)
    },
    **{
        getattr(np, name): getattr(maths, name)
        for name in ("floor", "ceil", "trunc", "abs", "round")
    },
    **{
        getattr(math, name): _to_integer(getattr(maths, name))
        for name in ("floor", "ceil", "trunc")
    },
    **{
        getattr(x, f"is{name}"): getattr(maths, f"is_{name}")
        for x in (math, np)
        for name in ("nan", "inf", "finite")
    },
    math.fabs: maths.abs,
    math.pow: maths.powf,
    math.prod: math.prod,
    np.power: operator.pow,
    np.minimum: _keeping_nan(maths.min),
    np.maximum: _keeping_nan(maths.max),
    np.where: select,
    dataclasses.replace: dataclasses.replace,
    isinstance: _is_instance,
    enumerate: lambda x, start=0: (
        Numbered(x, start) if isinstance(x, Slice) else enumerate(x, start)
    ),
    np.fmin: maths.min,
    np.fmax: maths.max,
    min: _spread(maths.min),
    max: _spread(maths.max),
    any: lambda items: reduce(operator.or_, map(truth, items)),
    all: lambda items: reduce(operator.and_, map(truth, items)),
    len: lambda x: x.len() if hasattr(x, "len") else len(x),
    round: _to_integer(maths.round),
    int: _to_integer(lambda x: x),
    float: lambda x: x if x.dtype == np.float64 else cast(x, float),
    bool: truth,
    range: _range,
}
_PURE = frozenset([
    "abs", "all", "any", "bin", "bool", "callable", "chr", "dict", "divmod", "enumerate", "float",
    "format", "frozenset", "hex", "int", "isinstance", "issubclass", "len", "list", "max", "min",
    "ord", "pow", "range", "repr", "reversed", "round", "set", "slice", "sorted", "str", "sum",
    "tuple", "type", "zip",
])  # fmt: skip
_CONSUMING = list, tuple, set, frozenset, sorted


def is_ours(value: Any) -> bool:
    """Whether it is this package's, and so neither changes nor needs tracing."""
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return isinstance(name, str) and name.partition(".")[0] == "accel_emu"


def _is_record(function: Any) -> bool:
    is_class = isinstance(function, type)
    return is_class and (
        dataclasses.is_dataclass(function) or issubclass(function, tuple | enum.Enum)
    )


def call(function: Any, arguments: list[Any], options: dict[str, Any], guards: Guards) -> Any:
    has_run_time = is_run_time([arguments, options])
    name = getattr(function, "__name__", repr(function))
    is_numpys_type = isinstance(function, type) and issubclass(function, np.generic)
    if isinstance(function, np.dtype) or (is_numpys_type and has_run_time):
        (value,) = arguments
        return cast(value, function)
    guards.watch([arguments, options, function if isinstance(function, type) else None])
    if function is print:
        return printing.print_values(*arguments, **options)
    if isinstance(function, Traced) or is_number(function) or not callable(function):
        raise KernelError(f"{function!r} cannot be called")
    if has_run_time and (
        meaning := next((y for x, y in _OF_RUN_TIME.items() if x is function), None)
    ):
        return meaning(*arguments, **options)
    if vars(builtins).get(name, builtins) is function:
        if name not in _PURE:
            raise KernelError(f"{name}() cannot be called in a kernel")
        if function in _CONSUMING and arguments:
            return function(bounded(*arguments), **options)
        return function(*arguments, **options)
    owner = function.__self__ if isinstance(function, MethodType | BuiltinMethodType) else None
    is_pure = owner is math or isinstance(owner, str | int | float | tuple | list | dict | range)
    if (
        is_ours(function)
        or _is_record(function)
        or owner is sys.modules["_operator"]
        or (is_pure and (owner is not math or not has_run_time))
    ):
        return function(*arguments, **options)
    if has_run_time or is_run_time(owner):
        raise KernelError(
            f"{name} is plain Python, so it cannot take values that are known only when the kernel "
            "runs; mark it @cube.function, or use cube's own functions"
        )
    with tracing(None):
        result = guards.read(lambda: function(*arguments, **options))
    if result is None and owner is not None and not isinstance(owner, ModuleType):
        raise KernelError(f"{name}() would change its object once, when the kernel is compiled")
    return result
