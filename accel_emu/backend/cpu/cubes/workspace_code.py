"""Compiled code's view of its workspace, and its calls to Python."""

from collections.abc import Sequence

from accel_emu.backend.cpu.cubes.records import CONTROL, HEADER, Areas, Outcome, Request
from accel_emu.ir.builder import Builder, Index, Value
from accel_emu.ir.cube_nodes import Hooks
from accel_emu.ir.nodes import I64
from accel_emu.ir.records import Record

_FUEL = 1 << 25  # statements between two polls: some milliseconds


class WorkspaceCode:
    """Its first statement lets go of the interpreter's lock, and `finish` takes it back."""

    watch: Value  # the checker's state, once the parameters have been read

    def __init__(
        self, b: Builder, base: Value, control: Value, areas: Areas, hooks: Hooks | None
    ) -> None:
        self.b, self.base, self.areas = b, base, areas
        self.header, self.control = Record(HEADER, base), Record(CONTROL, control)
        self.end = b.name()  # labels the block around all the work
        self.hooks, self._words = hooks, b.local(8 * 32 * bool(hooks))
        self._fuel = b.variable(I64, _FUEL)
        self.header.thread = b.call(self.header.release)

    def finish(self) -> None:
        self.b.call(self.header.acquire, self.header.thread)

    def stop(self, outcome: Outcome) -> None:
        self.header.outcome = outcome
        if outcome != Outcome.STUCK:
            self.control.stop = 1
        self.b.leave(self.end)

    def set_facts(self, number: int, facts: Sequence[Value]) -> None:
        self.header.number = number
        for at, fact in enumerate(facts):
            self.b.store(self.header.field("facts"), 8 * at, fact.convert(I64))

    def ask(self, request: Request) -> None:
        """Python runs its signal handlers meanwhile. If it raises, the caller gets the error."""
        b, header = self.b, self.header
        header.request = request
        self.finish()
        answer = b.call(header.invoke, header.host)
        header.thread = b.call(header.release)
        with b.when(answer.equals(0) | (self.control.stop > 0), is_rare=True):
            self.stop(Outcome.STOPPED)

    def probe(self, routine: int | None, plane: Index, mask: Index, *arguments: Index) -> None:
        """Calls a routine of the checker, if the kernel has it."""
        if routine is None or not self.hooks:
            return
        b, given = self.b, [0, 1, self.watch, self.base + self.areas.check, plane, mask, *arguments]
        for at, word in enumerate(given):
            b.store(
                self._words,
                8 * at,
                word.convert(I64) if isinstance(word, Value) else b.constant(I64, word),
            )
        b.call(
            b.load(I64, self.watch, self.hooks.routines_at + 8 * routine), b.address(self._words)
        )
        with b.when(b.load(I64, self.watch, 0) > 0, is_rare=True):
            self.ask(Request.FINDING)

    def hook(self, name: str, *arguments: Index) -> None:
        self.probe(getattr(self.hooks, name, None), 0, 0, *arguments)

    def charge(self, cost: Index) -> None:
        left = self._fuel.get() - cost
        self._fuel.set(left)
        with self.b.when(left < 0, is_rare=True):
            self._fuel.set(_FUEL)
            self.ask(Request.POLL)
