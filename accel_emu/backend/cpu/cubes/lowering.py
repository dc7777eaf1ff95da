"""Turns the statements of one unit into those of a whole plane."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, reduce
from typing import cast

from accel_emu.backend.cpu.cubes import planes, tallies
from accel_emu.backend.cpu.cubes.access import Access, interleaved
from accel_emu.backend.cpu.cubes.flow import Flow
from accel_emu.backend.cpu.cubes.lanes import Held, Runs, bits, has_any, lowest, scalar_of, uniform
from accel_emu.backend.cpu.cubes.records import Outcome, Request
from accel_emu.ir import cube_nodes, nodes, walk
from accel_emu.ir.builder import Value
from accel_emu.ir.cube_nodes import COUNTERS, PLANE, PLANE_DIM, SHARED
from accel_emu.ir.nodes import I32, I64, U32, Operand, Pointer, Register, Statement, Type
from accel_emu.ir.tallies import COUNTS, Accesses


class Lowering(Flow):
    """The scheduler gives it the built-in values, and the addresses of memories and maps."""

    memories: dict[Pointer, Value]
    maps: list[Value]

    def statement(self, statement: Statement) -> None:
        lanes, held, values = self.lanes, self.held, self.values
        match statement:
            case nodes.Compute(result, name, arguments):
                values[result.name] = lanes.compute(name, *map(held, arguments))
            case nodes.Convert(result, value):
                values[result.name] = lanes.convert(held(value), result.type)
            case nodes.Bitcast(result, value):
                values[result.name] = lanes.bitcast(held(value), result.type)
            case cube_nodes.Read(results, memory, index):
                accesses = self._accesses(memory, results[0].type, len(results), index)
                found = [value for access in accesses for value in access.read()]
                values.update((each.name, x) for each, x in zip(results, found, strict=True))
            case cube_nodes.Write(memory, index, written):
                accesses = self._accesses(memory, written[0].type, len(written), index)
                for at, access in enumerate(accesses):
                    access.write([held(each) for each in written[at : at + access.count]])
            case cube_nodes.Update():
                self._update(statement)
            case cube_nodes.Check():
                self._check(statement)
            case cube_nodes.Probe(is_per_unit=True):
                with self._each(statement):
                    pass
            case cube_nodes.Probe(routine, arguments, spread):
                words = *self._spilled(spread), *map(self._scalar, arguments)
                self.space.probe(routine, self._scalar(PLANE), bits(self.mask), *words)
            case cube_nodes.Tally():
                self._tally(statement)
            case cube_nodes.Print(text, printed):
                with self._each(statement, *printed) as (_, *own):
                    self._print(text, own)
            case cube_nodes.PlaneOperation() | cube_nodes.FragmentPlace():
                self._across_lanes(statement)
            case _:
                self._asynchronous(statement)

    def _at(self, operand: Operand, lane: Value) -> Value:
        return self.lanes.at(self.held(operand), lane)

    def _unit(self, lane: Value) -> Value:
        return self._at(PLANE, lane) * PLANE_DIM + lane

    def _accesses(self, memory: Pointer, type: Type, count: int, index: Operand) -> list[Access]:
        lanes, base, at, mask = (
            self.lanes,
            self.memories[memory],
            self.held(index),
            self.partial_mask,
        )
        if memory not in self.kernel.locals:
            return [Access(lanes, base, type, count, at, mask)]
        return [Access(lanes, base, type, 1, interleaved(lanes, at, n), mask) for n in range(count)]

    @contextmanager
    def _each(self, statement: Statement, *operands: Operand) -> Iterator[list[Value]]:
        """Gives a unit and its operands. If there is a result, the body adds that to the list."""
        b, result = self.b, getattr(statement, "result", None)
        results = (
            b.local(result.type.nbytes * PLANE_DIM) if result and result in self._used else None
        )
        probes = (
            [statement]
            if isinstance(statement, cube_nodes.Probe)
            else getattr(statement, "probes", ())
        )
        heads = [self._spilled(each.lanes) for each in probes]
        wanted = [*operands, *(argument for each in probes for argument in each.arguments)]
        with self.lanes.each(self.mask, *map(self.held, wanted)) as (lane, *own):
            rest = iter(own[len(operands) :])
            for probe, head in zip(probes, heads, strict=True):
                mask = b.constant(I64, 1) << lane.convert(I64)
                self.space.probe(
                    probe.routine,
                    self._scalar(PLANE),
                    mask,
                    *head,
                    *(next(rest) for _ in probe.arguments),
                )
            yield (given := [self._unit(lane), *own[: len(operands)]])
            if results:
                b.store(results, lane.convert(I64) * given[-1].type.nbytes, given[-1])
        if result and results:
            self.values[result.name] = b.load(result.type.vector(PLANE_DIM), results, 0)

    def _spilled(self, operand: Operand | None) -> list[Value]:
        if operand is None:
            return []
        self.b.store(self._spill, 0, self.vector(operand).convert(I64))
        return [self.b.address(self._spill)]

    @cached_property
    def _spill(self) -> Pointer:
        return self.b.local(8 * PLANE_DIM)

    @cached_property
    def _used(self) -> set[Register]:
        return {
            each for statement in walk.flatten(self.kernel.body) for each in walk.used(statement)
        }

    def _tally(self, tally: cube_nodes.Tally) -> None:
        with self.b.when(has_any(mask := self.mask)):
            if tally.index and isinstance(nbytes := tally.nbytes, nodes.Constant):
                at = self.vector(tally.index).convert(I64) * tally.item
                size = cast(int, nbytes.value)
                counts = tallies.of_accesses(self.lanes, mask, at, size, tally.is_shared)
            else:
                counts = tallies.of_copies(mask, self.vector(tally.nbytes))
            for column, name in enumerate(Accesses._fields[-COUNTS:], tally.row * COUNTS):
                if name in counts:
                    self.b.atomic("add", I64, self.memories[COUNTERS], 8 * column, counts[name])

    def _update(self, update: cube_nodes.Update) -> None:
        b, type, name = self.b, update.result.type, update.operation
        with self._each(update, update.index, *update.values) as given:
            _, index, *values = given
            address = self.memories[update.memory] + index.convert(I64) * type.nbytes
            if update.memory != SHARED:
                old = b.atomic(name, type, address, 0, *values)
            else:  # one thread runs the whole cube
                old = b.load(type, address, 0)
                if name != "load":
                    b.store(address, 0, cube_nodes.updated(name, old, values))
            given.append(old)

    def _check(self, check: cube_nodes.Check) -> None:
        index, length = map(self.held, check.facts) if check.is_of_index else (None, None)
        if not (
            isinstance(index, Runs)
            and isinstance(length, Runs)
            and length.is_uniform
            and index.type == length.type == I32
        ):
            return self._check_lanes(check)
        # If the last index of each run is inside, no lane needs a look.
        b, (bases, offsets, _) = self.b, self.lanes.rebased(index, len(index.bases))
        last = reduce(Value.maximum, (each.bitcast(U32) for each in bases)).convert(I64) + max(
            offsets
        )
        with b.when(last >= length.bases[0].convert(I64), is_rare=True):
            self._check_lanes(check)

    def _check_lanes(self, check: cube_nodes.Check) -> None:
        b, mask = self.b, self.mask
        if (holds := scalar_of(self.held(check.condition))) is None:
            mask = mask & ~self.vector(check.condition)
        with b.when(has_any(mask) if holds is None else ~holds, is_rare=True):
            lane = lowest(bits(mask))
            self.space.set_facts(check.fault, [self._at(each, lane) for each in check.facts])
            self.space.header.unit = self._unit(lane)
            self.space.stop(Outcome.FAULT)

    def _print(self, text: int, values: list[Value]) -> None:
        b = self.b
        words = b.address(b.local(8 * len(values) + 8))
        for at, value in enumerate(values):
            b.store(words, 8 * at, value.convert(I64))
        self.space.set_facts(text, [words])
        self.space.ask(Request.PRINT)

    def _across_lanes(self, statement: Statement) -> None:
        lanes, values, mask = self.lanes, self.values, self.partial_mask
        match statement:
            case cube_nodes.Ballot(result, condition):
                values[result.name] = uniform(bits(self.mask & self.vector(condition)))
            case cube_nodes.Exchange(result, value, source):
                values[result.name] = planes.exchange(
                    lanes, self.held(value), self.held(source), mask
                )
            case cube_nodes.Reduce(result, operation, value):
                values[result.name] = planes.reduce(operation, self.vector(value), mask)
            case cube_nodes.MatrixProduct(fragments=fragments, codes=codes):
                if codes:
                    planes.spread_codes(self.b, statement, [self.memories[each] for each in codes])
                planes.multiply(self.b, statement, [self.memories[each] for each in fragments])
            case cube_nodes.FragmentPlace((row, column), _, columns, element):
                cell = interleaved(lanes, self.held(element), 0)
                values[row.name] = lanes.compute(
                    "shr", cell, self._number(columns.bit_length() - 1)
                )
                values[column.name] = lanes.compute("and", cell, self._number(columns - 1))

    def _number(self, number: int) -> Held:
        return uniform(self.b.constant(I32, number))

    def _asynchronous(self, statement: Statement) -> None:
        copies = self.copies
        match statement:
            case cube_nodes.BarrierOperation(result, "count", barrier) if (
                number := scalar_of(self.held(barrier))
            ) is not None:
                self.values[result.name] = uniform(copies.barrier(number).count.convert(I32))
            case cube_nodes.BarrierOperation(_, operation, barrier, amount):
                with self._each(statement, barrier, amount) as given:
                    given.append(copies.operate(operation, *given))
            case cube_nodes.Copy(kind, target, to, source, origin, nbytes, size, barrier):
                with self._each(statement, barrier, to, origin, nbytes, size) as (
                    unit,
                    number,
                    *ends,
                ):
                    ends[:2] = self.memories[target] + ends[0], self.memories[source] + ends[1]
                    copies.start(kind, ends, number, unit)
            case cube_nodes.BoxCopy(map, address, box, barrier=signalled):
                shape = self.kernel.maps[map]
                with self._each(statement, signalled or address, address, *box) as (
                    unit,
                    number,
                    *place,
                ):
                    payload = shape.rows * shape.row_bytes
                    copies.start_box(
                        self.maps[map], payload, place, number if signalled else None, unit
                    )
            case cube_nodes.StoreGroup(operation, pending):
                with self._each(statement) as (unit,):
                    copies.store_group(operation, pending, unit)
            case cube_nodes.ProxyFence() | cube_nodes.Free():
                pass
            case _:
                super().statement(statement)
