"""One recorded call: its commands, and all else that it did to its context and its tensors."""

import copy
import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

from accel_emu.backend import tape as tapes
from accel_emu.backend.base import Buffer
from accel_emu.backend.tape import Tape
from accel_emu.errors import CapacityError, Site
from accel_emu.layout.mapping import Mapping
from accel_emu.layout.placement import Placement
from accel_emu.machine import execute, holes
from accel_emu.machine.capacity import Lease
from accel_emu.machine.holes import State
from accel_emu.machine.machine import Machine
from accel_emu.machine.replay import arguments, stays
from accel_emu.machine.replay.logs import Log
from accel_emu.machine.shape import Memory
from accel_emu.machine.storage import Ref, Storage
from accel_emu.machine.tensor import OnDevice

_lock = threading.Lock()  # a recording stands in for parts of its context
_UNRECORDED = ("host -> HBM", "cube kernel")  # routes whose effect depends on the host's arrays


class Call(NamedTuple):
    machine: Machine
    tensors: list[OnDevice]
    storages: list[Storage]  # of the tensors, each once
    numbers: list[int]
    site: Site

    def inputs(self) -> list[int]:
        """All that may differ between the calls that one recording serves."""
        starts = [tensor._ref.start for tensor in self.tensors]
        return [*self.numbers, *starts, *[storage.origin for storage in self.storages]]


class _Outcome(NamedTuple):
    """A storage after the call. One that the call made has a model to copy."""

    slot: int | None  # unless it keeps its buffer
    placement: Placement
    has_padding: bool
    is_reshaped: bool
    model: Storage | None
    room: int  # the bytes that it claims


class Recording:
    """`record` runs the first call, and `replay` any later one that it `admits` and `fits`."""

    def __init__(self, call: Call) -> None:
        self.tape, self._site = Tape(), call.site
        self._events: list[tuple[int, tuple[Any, ...]]] = []  # each after so many steps
        self._hole_log: list[tuple[int, int, tuple[Any, ...]]] = []
        self._before = [(holes.copied(s.holes), s.is_reshaped) for s in call.storages]
        self._sited: tuple[Site, list[Any]] | None = None
        self._log = Log()
        self._written: WeakSet[Storage] = WeakSet()
        self.is_replayable, self.number = True, next(call.machine.recording_numbers)
        self.scalars: list[tuple[Callable[[], Any], Any]] = []  # captured ones, as they were

    def record(self, call: Call, body: Callable[[list[OnDevice], list[int]], Any]) -> Any:
        machine, ledger = call.machine, self.tape.ledger
        uses: dict[Memory, list[Sequence[Lease]]] = {memory: [] for memory in machine.memories}
        symbols = iter([ledger.input(value) for value in call.inputs()])
        numbers = [next(symbols) for _ in call.numbers]
        tensors = [_starting_at(tensor, next(symbols)) for tensor in call.tensors]
        used = machine.hbm.peak = machine.hbm.used
        with _lock, self._watching(machine, uses), self._aliasing(call, symbols) as aliases:
            results, numbers_out = list[OnDevice](), list[int]()
            self._result = arguments.flatten(body(tensors, numbers), results, numbers_out)
            storages = [*dict.fromkeys([*call.storages, *(each._ref.storage for each in results)])]
            self._outcomes = [self._outcome(s, aliases.get(s)) for s in storages]
        self._hbm = machine.hbm.peak - used
        self._log.close(storages)
        self._numbers = [*map(ledger.place_of, numbers_out)]
        self._views = [
            (
                type(each),
                storages.index(ref.storage),
                ref.shape,
                ledger.place_of(ref.start),
                ref[3:],
            )
            for each in results
            for ref in [each._ref]
        ]
        self.tape.close({each.slot for each in self._outcomes if each.slot is not None})
        lasting = {each.lease: number for number, each in enumerate(storages) if each.lease}
        self._stays = {m: stays.summarise(uses[m], lasting, len(call.storages)) for m in uses}
        result = self._rebuilt(machine, storages, ledger.values)
        if not self._is_complete(call) or self._has_kept_tensors(storages):
            self.give_up()
        return result

    def give_up(self) -> None:
        """From now on, it only says that calls like this one must run in full."""
        self.is_replayable, self._result = False, None
        self.tape.steps, self.tape.buffers = [], []

    def _has_kept_tensors(self, returned: list[Storage]) -> bool:
        """Whether the function put a new tensor somewhere, such as in a global or an attribute."""
        self._written.difference_update(returned)
        if self._written:
            gc.collect()
        return bool(self._written)

    @contextmanager
    def _watching(self, machine: Machine, uses: dict[Memory, Any]) -> Iterator[None]:
        def logged(method: Callable[..., None], log: Callable[..., None], *given: Any) -> None:
            method(*given)
            if tapes.local.tape is self.tape:
                log(*given)

        def note_use(memory: Memory, leases: Sequence[Lease], only_check: bool = False) -> None:
            uses[memory] += [] if only_check else [leases]

        def note_event(*given: Any) -> None:
            event, work, refs = given[:5], given[5], given[6:]
            self._events.append((len(self.tape.steps), event))
            self._log.note(work, refs, self.tape.ledger)
            self._written.update(ref.storage for ref in refs[:1] if ref)

        backend, trace = machine.backend, vars(machine.trace)
        trace["record"] = partial(logged, machine.trace.record, note_event)
        for name, memory in machine.memories.items():
            vars(memory)["use"] = partial(logged, memory.use, partial(note_use, name))
        machine.backend, tapes.local.tape = tapes.recorder(backend), self.tape
        try:
            yield
        finally:
            machine.backend, tapes.local.tape, self.tape.ledger.is_open = backend, None, False
            del trace["record"]
            for memory in machine.memories.values():
                del vars(memory)["use"]

    @contextmanager
    def _aliasing(self, call: Call, origins: Iterator[int]) -> Iterator[dict[Storage, Buffer]]:
        def note(number: int, start: int, *entry: Any) -> None:
            place = self.tape.ledger.place_of(start)
            self._hole_log.append((len(self.tape.steps), number, (place, *entry)))

        aliases, real = {}, {storage: storage.origin for storage in call.storages}
        for number, (storage, origin) in enumerate(zip(call.storages, origins, strict=True)):
            storage.buffer = aliases[storage] = self.tape.argument(storage.buffer)
            storage.origin, storage.log = origin, partial(note, number)
        try:
            yield aliases
        finally:
            for storage, alias in aliases.items():
                storage.log = None
                if storage.buffer is alias:
                    storage.buffer, storage.origin = self.tape.real(alias), real[storage]

    def _outcome(self, storage: Storage, alias: Buffer | None) -> _Outcome:
        model, room = None, 0
        if not alias:
            storage.stop_borrowing()
            model = copy.copy(storage)
            del model.machine, model.buffer
            model.borrowers = model.claim = model.lease = None
            model.holes = holes.copied(storage.holes)
            room = storage.tenant[0] if storage.tenant else 0
        slot = None if storage.buffer is alias else self.tape.slot_of(storage.buffer)
        return _Outcome(
            slot, storage.placement, storage.has_padding, storage.is_reshaped, model, room
        )

    def _is_complete(self, call: Call) -> bool:
        """Whether the tape and the logs account for all that the call did."""
        events = [event for _, event in self._events]
        has_boxes = any(event[0].startswith("tma_") for event in events)
        had_holes = any(state for state, _ in self._before)
        states = self._holes_after([state for state, _ in self._before], self.tape.ledger.values)
        plain = bool | float | str | Mapping | None
        return (
            not self.tape.is_opaque
            and not any(event[2] in _UNRECORDED for event in events)
            and not (has_boxes and (had_holes or not self.tape.box_commands))
            and all(isinstance(each, plain) for each in arguments.others(self._result))
            and states is not None
            and all(map(holes.is_same, states, (storage.holes for storage in call.storages)))
        )

    def _holes_after(
        self, before: list[State], values: list[int], steps: float = float("inf")
    ) -> list[State] | None:
        """The arguments' holes after so many steps, unless what is read of them has changed."""
        states = [*map(holes.copied, before)]
        for time, number, (start, is_read, given, expected) in self._hole_log:
            if time > steps:
                break
            if is_read:
                if holes.read(states[number], *(*given, values[start])) != expected:
                    return None
            else:
                states[number] = holes.write(states[number], *(*given, values[start]))
                # A tensor with no holes logs no reads.
                if states[number] and not expected:
                    return None
        return states

    def admits(self, call: Call) -> list[int] | None:
        """The ledger's values for a call, if it would take the recorded one's path."""
        for number, (storage, (state, was_reshaped)) in enumerate(
            zip(call.storages, self._before, strict=True)
        ):
            is_written = number in self.tape.written
            if (storage.holes and not state) or (
                is_written and storage.is_reshaped != was_reshaped
            ):
                return None
        values = self.tape.ledger.evaluate(call.inputs())
        if values is None or not self.is_replayable or not self._hole_log:
            return values
        return (
            None if self._holes_after([s.holes for s in call.storages], values) is None else values
        )

    def fits(self, call: Call) -> bool:
        machine, leases = call.machine, [storage.lease for storage in call.storages]
        try:
            for name, summary in self._stays.items():
                stays.repeat(machine.memories[name], summary[:1], leases, dry=True)
        except CapacityError:
            return False
        return machine.hbm.used + self._hbm <= machine.hbm.capacity

    def replay(self, call: Call, values: list[int]) -> Any:
        machine, storages = call.machine, call.storages.copy()
        buffers: list[Any] = self.tape.buffers.copy()
        for number, storage in enumerate(storages):
            buffers[number] = storage.buffer
            if storage.borrowers and not storage.borrowed and number in self.tape.written:
                storage.release_borrowers(storages)
        allocate, allocate_part, done = machine.backend.allocate, machine.backend.allocate_part, 0
        tenants = [storage.tenant for storage in storages] if machine.trace.logs else []
        try:
            for new, command, operands, scalars, dead in self.tape.steps:
                for slot, nbytes, skipped in new:
                    buffers[slot] = allocate_part(nbytes, skipped) if skipped else allocate(nbytes)
                command(
                    [(buffers[slot], values[place]) for slot, place in operands],
                    [values[place] for place in scalars] if scalars else (),
                )
                for slot in dead:
                    buffers[slot] = None
                done += 1
        finally:
            events = self._note_effects(call, values, done)
            for log in machine.trace.logs:
                log.append(partial(self._log.entries, events, tenants, values))
        for number, outcome in enumerate(self._outcomes):
            if outcome.model:
                storages.append(self._made(call, outcome.model, outcome.room))
                tenants.append(storages[-1].tenant)
            storage = storages[number]
            if outcome.slot is not None:
                storage.adopt(buffers[outcome.slot], outcome.placement)
            storage.has_padding = outcome.has_padding
            storage.is_reshaped |= outcome.is_reshaped
        leases = [storage.lease for storage in storages]
        for name, summary in self._stays.items():
            stays.repeat(machine.memories[name], summary, leases, dry=False)
        return self._rebuilt(machine, storages, values)

    def _note_effects(self, call: Call, values: list[int], steps: int) -> list[Any]:
        """Gives the events of so many steps."""
        if not self._sited or self._sited[0] != call.site or steps < len(self.tape.steps):
            events: list[Any] = [
                (*event[:-1], call.site) if event[-1] == self._site else event
                for time, event in self._events
                if time <= steps
            ]
            self._sited = (call.site, events) if steps == len(self.tape.steps) else None
        call.machine.trace.extend(events := self._sited[1] if self._sited else events)
        if self._hole_log:
            states = self._holes_after([each.holes for each in call.storages], values, steps)
            for storage, state in zip(call.storages, states or (), strict=True):
                storage.holes = state
        return events

    def _made(self, call: Call, model: Storage, room: int) -> Storage:
        storage, machine = Storage.__new__(Storage), call.machine
        vars(storage).update(vars(model), machine=machine)
        storage.holes = holes.copied(model.holes)
        storage.site = call.site if model.site == self._site else model.site
        if model.shape.memory is Memory.HBM:
            execute.settle(storage, room)
        else:
            execute.lease_for(storage, room)
        return storage

    def _rebuilt(self, machine: Machine, storages: list[Storage], values: list[int]) -> Any:
        tensors = [
            kind(Ref(storages[number], shape, values[start], *rest))
            for kind, number, shape, start, rest in self._views
        ]
        numbers = [values[place] for place in self._numbers]
        return arguments.rebuild(self._result, machine, iter(tensors), iter(numbers))


def _starting_at(tensor: OnDevice, start: int) -> OnDevice:
    return type(tensor)(tensor._ref._replace(start=start)) if tensor._ref.windowed else tensor
