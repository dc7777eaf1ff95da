"""A kernel traced for one signature, and the commands that have been compiled from it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from accel_emu.backend.base import Backend, CubeCommand
from accel_emu.backend.select import select
from accel_emu.check.instrument import Checked, Use
from accel_emu.cube import grids
from accel_emu.cube.guards import Guards, freeze
from accel_emu.cube.source import Function
from accel_emu.cube.statements import Frame
from accel_emu.cube.tracer import Origin, Tracer, tracing
from accel_emu.errors import CapacityError, KernelError
from accel_emu.ir import nodes, walk
from accel_emu.ir.cube_nodes import EXIT
from accel_emu.ir.tallies import Tallied

_MOST_WORDS = 500  # CUDA passes 4 KiB of arguments


class Constant:
    def __init__(self, value: Any) -> None:
        self.value, self._key = value, freeze(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and other._key == self._key

    def __hash__(self) -> int:
        return hash(self._key)


class Trace:
    """`values` has each argument's kind, or a `Constant`, in the build of the tuples given."""

    def __init__(
        self,
        kernel: Function,
        names: Sequence[str],
        values: Sequence[Any],
        shape: grids.Shape,
        is_wide: bool,
    ) -> None:
        self.guards, self.origins = Guards(), list[Origin]()
        self.guards.read(getattr, kernel.python, "__code__")
        self._b = b = Tracer(kernel.python.__name__, shape.dim, is_wide)
        definition = kernel.source.definition
        if not isinstance(definition.body, list):
            raise KernelError("a kernel is defined with `def`")
        with tracing(b), np.errstate(all="ignore"):  # NumPy's scalars wrap, as a kernel's do
            given = {name: self._traced(name, x) for name, x in zip(names, values, strict=True)}
            b.emit(whole := nodes.Block(EXIT, []))
            with b.inside(whole.body):
                Frame(b, self.guards, kernel, given).body(definition.body)
            for decide in b.at_end:
                decide()
        self.kernel, self.map_uses = b.cube, b.map_uses
        self.kernel.body = walk.tidy(b.statements)
        if (words := len(b.cube.parameters) + 8 + 56 * len(b.cube.maps)) > _MOST_WORDS:
            raise CapacityError(
                f"the arguments of {b.cube.name} take more than a launch's 4 KiB; pass fewer",
                needed=8 * words,
                capacity=8 * _MOST_WORDS,
            )
        self.commands: dict[Backend, CubeCommand] = {}
        self._variants: dict[tuple[tuple[Use, ...] | None, bool], Variant] = {}
        self.is_rehearsed = False  # whether a launch on a GPU has passed the checker

    def _traced(self, name: str, value: Any) -> Any:
        if isinstance(value, Constant):
            return value.value
        if isinstance(value, Tuple):
            return value.build(self._traced(f"{name}[{n}]", x) for n, x in enumerate(value[1:]))
        self.origins.append(Origin(name, None))
        return value.trace(self._b, self.origins[-1])

    def command(self, backend: Backend) -> CubeCommand:
        if backend not in self.commands:
            self.commands[backend] = backend.cube_command(self.kernel)
        return self.commands[backend]

    def on_cpu(self, uses: tuple[Use, ...] | None, counts: bool) -> "Variant":
        """Under the checker if there are `uses`, and counting its accesses if asked to."""
        if (uses, counts) not in self._variants:
            checked, cpu = None if uses is None else Checked(self.kernel, uses), select("cpu")
            kernel = checked.kernel if checked else self.kernel
            tallied = Tallied(kernel, self.kernel) if counts else None
            kernel = tallied.kernel if tallied else kernel
            command = cpu.checked_command(checked, kernel) if checked else cpu.cube_command(kernel)
            self._variants[uses, counts] = Variant(checked, tallied, command)
        return self._variants[uses, counts]


class Variant(NamedTuple):
    checked: Checked | None
    tallied: Tallied | None
    command: Callable[..., None]


class Tuple(tuple[Any, ...]):
    """The type of a tuple argument, and then its items."""

    def build(self, items: Iterator[Any]) -> Any:
        return getattr(self[0], "_make", self[0])(items)
