"""`Kernel`: traces a function once for each signature, and launches it."""

import ctypes
import enum
import inspect
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Annotated, Any, NoReturn, TypeVar

import numpy as np

from accel_emu.backend import listings
from accel_emu.backend.base import Backend, CubeCommand
from accel_emu.cube import grids, signatures
from accel_emu.cube.arguments import Argument
from accel_emu.cube.guards import Guards, freeze
from accel_emu.cube.launches import Launch
from accel_emu.cube.signatures import NARROW, PLACE, Memory
from accel_emu.cube.source import Function, annotation_of
from accel_emu.cube.traces import Constant, Trace, Tuple
from accel_emu.errors import ArgumentError, KernelError, user_site
from accel_emu.layout import dtypes
from accel_emu.machine.machine import Machine
from accel_emu.tiles.strided import dense_layout

_T = TypeVar("_T")
Constexpr = Annotated[_T, "Constexpr"]

_MOST_TRACES = 512
_ALWAYS_CONSTANT = type(None), str, np.dtype, enum.Enum
_address_of, _first_byte = ctypes.addressof, ctypes.c_char.from_buffer


@lru_cache(maxsize=4096)
def _dense(dtype: dtypes.DType, shape: tuple[int, ...]) -> tuple[int, bytes] | None:
    """A number for a dense array's kind and its layout, if it can be used with no preparation."""
    if dtype not in dtypes.NAMES or not 0 < np.prod(shape, dtype=object) < NARROW:
        return None
    kind = _KINDS.setdefault(Memory(dtype, len(shape), False, False), len(_KINDS))
    return kind, signatures.layout_words(shape, dense_layout(shape, 1)[0])


_KINDS: dict[Memory, int] = {}


class Kernel(Function):
    """A function that every unit of a grid runs."""

    def __init__(self, python: Callable[..., Any]) -> None:
        super().__init__(python)
        self._signature = inspect.signature(self.python)
        parameters = list(self._signature.parameters.values())
        self.names = [each.name for each in parameters]
        notes = [annotation_of(self.python, each.annotation) for each in parameters]
        self._is_constexpr = ["Constexpr" in str(each) for each in notes]
        self._dtypes = [each if isinstance(each, np.dtype) else None for each in notes]
        is_simple = all(each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters)
        self._count = (
            len(parameters) if is_simple and self._dtypes.count(None) == len(parameters) else -1
        )
        self._traces: dict[Hashable, Trace] = {}
        self._direct: dict[Hashable, tuple[Guards, CubeCommand]] = {}

    def __call__(self, *arguments: Any, **options: Any) -> NoReturn:
        name = self.python.__name__
        raise KernelError(
            f"a kernel is launched, as in {name}.launch(ctx, cube_count, cube_dim, ...)"
        )

    def launch(
        self, ctx: Machine, cube_count: Any, cube_dim: Any, /, *arguments: Any, **options: Any
    ) -> None:
        """Runs the grid, on every chip that its HBM tensors are on, and waits for it."""
        if not isinstance(ctx, Machine):
            raise ArgumentError(f"a launch takes a Context first, not {ctx!r:.60}")
        shape, site = grids.shape(cube_count, cube_dim), user_site()
        key, words, launched = None, b"", None
        if (
            len(arguments) == self._count
            and not (options or ctx.check or ctx.trace.logs)
            and ctx.backend.runs_host_arrays
        ):
            key, words = self._as_they_are(ctx.backend, shape, arguments)
        if (direct := self._direct.get(key)) and direct[0].hold():
            if shape.grid.cubes:
                direct[1](shape.grid, words, ())
        else:
            trace, passed = self._trace(ctx, shape, self._bind(arguments, options))
            launched = Launch(ctx, trace, passed).run(shape.grid)
            if key:
                _remember(self._direct, key, (trace.guards, trace.command(ctx.backend)))
        ctx.trace.record(self.python.__name__, "cube", "cube kernel", 0, site, launched)

    def _as_they_are(
        self, backend: Backend, shape: grids.Shape, arguments: Sequence[Any]
    ) -> tuple[Hashable, bytes]:
        """The short way, for numbers and for dense, writable NumPy arrays."""
        key: list[Any] = [backend, shape.dim, shape.is_wide]
        words = shape.words
        for value, is_constant in zip(arguments, self._is_constexpr, strict=True):
            kind = type(value)
            if is_constant:
                key.append((value,) if kind is int else freeze(value))
            elif kind is np.ndarray and (layout := _dense(value.dtype, value.shape)):
                try:
                    address = _address_of(_first_byte(value))
                except (TypeError, ValueError):  # read-only, strided, or of a type without buffers
                    if not (value.flags.c_contiguous and value.flags.writeable):
                        return None, b""
                    address = value.ctypes.data
                start, excess = divmod(address & 15, value.itemsize)
                if excess:
                    return None, b""
                key.append(layout[0])
                words += PLACE.pack(address & -16, start) + layout[1]
            elif kind is int or kind is float:
                number, word = signatures.number(value)
                key.append(number)
                words += word
            else:
                return None, b""
        return tuple(key), words

    def _bind(self, arguments: Sequence[Any], options: dict[str, Any]) -> list[Any]:
        if len(arguments) == self._count and not options:
            return list(arguments)
        try:
            bound = self._signature.bind(*arguments, **options)
        except TypeError as error:
            raise ArgumentError(
                f"{self.python.__name__}({', '.join(self.names)}): {error}"
            ) from None
        bound.apply_defaults()
        return list(bound.arguments.values())

    def _trace(
        self, ctx: Machine | None, shape: grids.Shape, values: Sequence[Any]
    ) -> tuple[Trace, list[bytes | Argument]]:
        passed: list[bytes | Argument] = []

        def kind_of(name: str, value: Any) -> Any:
            if isinstance(value, _ALWAYS_CONSTANT) or callable(value):
                return Constant(value)
            if isinstance(value, tuple):
                return Tuple(
                    [type(value), *(kind_of(f"{name}[{n}]", x) for n, x in enumerate(value))]
                )
            try:
                if isinstance(value, int | float | np.generic):
                    kind, word = signatures.number(value)
                    passed.append(word)
                    return kind
                passed.append(argument := Argument(value, name, ctx))
            except ArgumentError as error:
                raise ArgumentError(
                    f"`{name}`, a {type(value).__name__}, cannot be passed: {error.message}. A "
                    "value for the compiler needs the annotation cube.Constexpr"
                ) from None
            return argument.kind

        kinds = tuple(
            Constant(value)
            if is_constant
            else kind_of(name, value if dtype is None else _typed(value, dtype))
            for name, value, is_constant, dtype in zip(
                self.names, values, self._is_constexpr, self._dtypes, strict=True
            )
        )
        is_wide = shape.is_wide or any(isinstance(x, Argument) and x.is_wide for x in passed)
        key = kinds, shape.dim, is_wide
        if (trace := self._traces.get(key)) is None or not trace.guards.hold():
            _remember(self._traces, key, trace := Trace(self, self.names, kinds, shape, is_wide))
        for each, origin in zip(passed, trace.origins, strict=True):
            if isinstance(each, Argument):
                each.origin = origin
        return trace, passed

    def _shown(self, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        if len(given := [each for each in arguments if not isinstance(each, Machine)]) < 2:
            raise ArgumentError("give the cube count, the cube dim and the arguments, as to launch")
        count, dim, *rest = given
        return self._trace(None, grids.shape(count, dim), self._bind(rest, options))[0].kernel

    def cuda_source(self, *arguments: Any, **options: Any) -> str:
        """The CUDA C++ for sm_90, given the count, the dim and the arguments. It needs no GPU."""
        return listings.cuda_source(self._shown(arguments, options))

    def llvm_ir(self, *arguments: Any, **options: Any) -> str:
        """The LLVM IR for the CPU, given the count, the dim and the arguments."""
        return listings.llvm_ir(self._shown(arguments, options))


def _typed(value: Any, dtype: dtypes.DType) -> Any:
    """A number whose parameter is annotated with a dtype."""
    return np.array(dtypes.scalar_bits(value, dtype), dtypes.unsigned(dtype)).view(dtype)[()]


def _remember(cache: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    cache[key] = value
    for oldest in list(cache)[:-_MOST_TRACES]:
        cache.pop(oldest, None)
