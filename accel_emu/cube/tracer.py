"""The state of one trace: the kernel so far, and the memory that it has taken."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from accel_emu.backend.cubes import Dim
from accel_emu.errors import CapacityError, EmulatorError, KernelError, Site
from accel_emu.ir import cube_nodes
from accel_emu.ir.builder import Builder, Value
from accel_emu.ir.cube_nodes import CubeKernel
from accel_emu.ir.nodes import BOOL, Pointer, Register, Statement, Type
from accel_emu.layout.dtypes import DType, i32, i64

MOST_SHARED_BYTES, MOST_LOCAL_BYTES = 227 << 10, 512 << 10  # an H100's

_current: ContextVar["Tracer | None"] = ContextVar("tracer", default=None)


def current() -> "Tracer":
    if (tracer := _current.get()) is None:
        raise KernelError(
            "this works only inside a kernel; mark the function that calls it with "
            "@cube.kernel or @cube.function"
        )
    return tracer


@contextmanager
def tracing(tracer: "Tracer | None") -> Iterator[None]:
    token = _current.set(tracer)
    try:
        yield
    finally:
        _current.reset(token)


@dataclass(eq=False)
class Origin:
    """An argument or an allocation, and what the kernel does with it."""

    name: str | None
    site: Site | None
    alignment: int = 16
    span: range = range(0)  # of an allocation in shared memory
    item_bytes: int = 1
    is_packed: bool = False
    scope: list[Statement] | None = None  # in which it was made
    freed_at: Site | None = None
    uses: set[str] = field(default_factory=set)

    def __str__(self) -> str:
        return f"`{self.name}`" if self.name else f"the memory made at {self.site}"


class Tracer(Builder):
    def __init__(self, name: str, dim: Dim, is_wide: bool) -> None:
        super().__init__()
        self.cube = CubeKernel(name, dim, [*cube_nodes.COUNTS, cube_nodes.CHIP])
        self.index_type: DType = i64 if is_wide else i32
        self.allocations: list[Origin] = self.cube.allocations
        self.map_uses: list[tuple[Origin, bool]] = []  # and whether it stores
        self.at_end: list[Callable[[], None]] = []
        self.adapted = 0  # how often a weakly typed value took a type other than its default

    def age(self, register: Register) -> int:
        """How many names had been given out when it was made."""
        return int(register.name[1:]) if register.name[1:].isdigit() else 0

    def parameter(self, type: Type) -> Value:
        self.cube.parameters.append(register := Register(type, self.name()))
        return Value(self, register)

    def memory(self) -> Pointer:
        self.cube.parameters.append(pointer := Pointer(self.name()))
        return pointer

    def place(self) -> int:
        assert self.site
        self.cube.places.append(self.site)
        return len(self.cube.places) - 1

    def local_array(self, type: Type, count: int) -> Pointer:
        self.cube.locals[pointer := Pointer(self.name())] = type, max(1, count)
        total = sum(type.nbytes * count for type, count in self.cube.locals.values())
        if total > MOST_LOCAL_BYTES:
            raise CapacityError(
                f"a unit's local arrays would take {total:,} bytes, but it has "
                f"{MOST_LOCAL_BYTES:,}; keep the data in a tensor",
                needed=total,
                capacity=MOST_LOCAL_BYTES,
            )
        return pointer

    def shared_span(self, cells: int, bits: int, alignment: int) -> Origin:
        """Takes the lowest address at which it fits."""
        start, nbytes = 0, -(-cells * bits // 8)
        taken = [each.span for each in self.allocations if not each.freed_at]
        for span in sorted(taken, key=lambda span: span.start):
            if start + nbytes > span.start:
                start = max(start, span.stop + -span.stop % alignment)
        origin = Origin(
            None,
            self.site,
            alignment,
            range(start, start + nbytes),
            max(1, bits // 8),
            bits == 4,
            self.statements,
        )
        self.allocations.append(origin)
        self.cube.shared_bytes = max(self.cube.shared_bytes, start + nbytes)
        self.check_shared()
        return origin

    def check_shared(self, more_barriers: int = 0) -> None:
        barriers = len(self.cube.barriers) + more_barriers
        total = self.cube.shared_bytes + cube_nodes.BARRIER_BYTES * barriers
        if total > MOST_SHARED_BYTES:
            listed = (
                f"{each} has {len(each.span):,}" for each in self.allocations if not each.freed_at
            )
            raise CapacityError(
                f"the cube needs {total:,} bytes of shared memory, but has {MOST_SHARED_BYTES:,} "
                f"({', '.join([*listed, f'{barriers:,} barriers have 8 each'])}); use smaller "
                "stages, or free() those that are finished with",
                needed=total,
                capacity=MOST_SHARED_BYTES,
            )

    def checkpoint(self) -> Callable[[], None]:
        """Gives the function that forgets all that is traced from here on."""
        cube, locals, shared_bytes = self.cube, dict(self.cube.locals), self.cube.shared_bytes
        lists: list[list[Any]] = [self.statements, self.allocations, self.map_uses, self.at_end]
        lists += [cube.maps, cube.barriers, cube.places, cube.faults, cube.texts]
        lengths = [len(each) for each in lists]

        def roll_back() -> None:
            cube.locals, cube.shared_bytes = dict(locals), shared_bytes
            for each, length in zip(lists, lengths, strict=True):
                del each[length:]

        return roll_back

    def refuse_where(
        self,
        is_bad: Any,
        error: Callable[..., EmulatorError],
        *facts: Any,
        is_of_index: bool = False,
    ) -> None:
        """A unit that finds the condition true ends the launch with `error(*facts)`."""
        if (is_bad if isinstance(is_bad, bool) else is_bad.constant()) in (False, 0):
            return
        site, traced = self.site, [each for each in facts if not isinstance(each, int)]
        known = [each if isinstance(each, int) else each.dtype for each in facts]

        def fault(where: str, words: Sequence[int]) -> Exception:
            found = iter(np.array(words, np.int64))
            made = error(*(x if isinstance(x, int) else int(next(found).astype(x)) for x in known))
            made.site, made.message = site or made.site, f"in {where}, {made.message}"
            return made

        self.cube.faults.append(fault)
        holds = self.constant(BOOL, 0) if isinstance(is_bad, bool) else ~is_bad.value
        operands = tuple(each.value.operand for each in traced)
        self.emit(cube_nodes.Check(holds.operand, len(self.cube.faults) - 1, operands, is_of_index))
