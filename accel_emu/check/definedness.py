"""A pass that gives each value a code: 0 if it is defined, or else where it comes from.

An undefined value may be moved and computed with. It is reported where it decides an address or a
branch, or leaves in an array. An HBM tensor takes the undefined cells of another as its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

from accel_emu.check.marks import Marks, marked, unmarked
from accel_emu.check.state import FIRST_MARK, FIRST_READ_CODE, NEVER_WRITTEN
from accel_emu.ir import cube_nodes, nodes, walk
from accel_emu.ir.builder import Builder, Value, Variable
from accel_emu.ir.cube_nodes import EXIT, SHARED, UNDEFINED, CubeKernel
from accel_emu.ir.nodes import I32, U8, Operand, Pointer, Register, Statement, Type

_CARRIERS = nodes.Convert, nodes.Bitcast, cube_nodes.FragmentPlace


class Definedness:
    """`report` emits the probe for a code at a statement, given what the value decides there.

    `mark_copy` gives the probe that tells the next copy the marks of its source and its target.
    """

    def __init__(
        self,
        kernel: CubeKernel,
        tracked: Sequence[Pointer],
        untracked: set[Pointer],
        report: Callable[[Builder, Value, Statement, str], None],
        mark_copy: Callable[[Operand, Operand], cube_nodes.Probe],
    ) -> None:
        self.b, self.kernel, self.report = Builder("u"), kernel, report
        self.marks, self.mark_copy = Marks(self.b, kernel), mark_copy
        self.reads: list[cube_nodes.Effect] = []  # by their codes, from FIRST_READ_CODE
        # A mirror has a code in every byte, but a local array's has one for each element.
        self.mirrors = {each: Pointer(f"{each.name}_codes") for each in [*tracked, *kernel.locals]}
        if SHARED not in untracked:
            self.mirrors[SHARED] = UNDEFINED
        self.locals = {self.mirrors[each]: (U8, n) for each, (_, n) in kernel.locals.items()}
        self.codes: dict[Operand, Value] = {}
        self.variables: dict[Operand, Variable] = {}
        self.doubtful = self._doubtful()
        for mirror, (_, count) in self.locals.items():
            self._fill(mirror, count)
        self.b.emit(whole := nodes.Block(EXIT, []))
        with self.b.inside(whole.body):
            for each in kernel.body:  # a kernel has this block only if it has a `return`
                self.body(
                    each.body if isinstance(each, nodes.Block) and each.label == EXIT else [each]
                )

    def _doubtful(self) -> set[Register]:
        statements, found, size = walk.flatten(self.kernel.body), set[Register](), -1
        while size != (size := len(found)):
            for each in statements:
                if isinstance(each, cube_nodes.Read | cube_nodes.Update):
                    found.update(walk.defined(each) if each.memory in self.mirrors else ())
                elif not found.isdisjoint(walk.used(each)):
                    found.update(walk.defined(each))
        return found

    def _fill(self, mirror: Pointer, count: int) -> None:
        b = self.b
        with b.block() as done:
            at = b.variable(I32)
            b.emit(loop := nodes.Loop([], count))
            with b.inside(loop.body):
                b.leave(done, at.get() >= count)
                b.emit(
                    cube_nodes.Write(mirror, at.get().operand, (nodes.Constant(U8, NEVER_WRITTEN),))
                )
                at.set(at.get() + 1)

    def code(self, *operands: Operand) -> Value | None:
        found = [
            self.variables[x].get() if x in self.variables else self.codes.get(x) for x in operands
        ]
        known = [each for each in found if each is not None]
        return reduce(Value.maximum, known) if known else None

    def code_or_zero(self, *operands: Operand) -> Value:
        code = self.code(*operands)
        return self.b.constant(U8, 0) if code is None else code

    def require(self, statement: Statement, role: str, code: Value | None, least: int = 1) -> None:
        if code is not None:
            with self.b.when(code >= least):
                self.report(self.b, code, statement, role)
                if role != "an output":
                    self.b.leave(EXIT)  # the others go on, and may show that it was a race

    def _word(self, memory: Pointer, type: Type) -> Type:
        return U8 if memory in self.kernel.locals else Type("u", type.bits)

    def load(
        self, statement: cube_nodes.Read | cube_nodes.Update, type: Type, count: int
    ) -> list[Value]:
        b, word = self.b, self._word(statement.memory, type)
        results = tuple(Register(word, b.name()) for _ in range(count))
        b.emit(cube_nodes.Read(results, self.mirrors[statement.memory], statement.index))
        if not (
            self.reads
            and self.reads[-1].site == statement.site
            and self.reads[-1].subject == statement.subject
        ):
            self.reads.append(statement)
        own = min(FIRST_READ_CODE + len(self.reads) - 1, FIRST_MARK - 1)
        codes = [Value(b, each).convert(U8) for each in results]
        if self.marks and statement.memory == SHARED:
            mark = self.marks.at(statement.subject, statement.index, type.nbytes)
            codes = [unmarked(each, mark) for each in codes]
        return [each.equals(NEVER_WRITTEN).select(own, each) for each in codes]

    def store(
        self,
        statement: cube_nodes.Write | cube_nodes.Update,
        type: Type,
        codes: Sequence[Value | None],
    ) -> None:
        b, memory, known = self.b, statement.memory, [each for each in codes if each is not None]
        if memory != SHARED and memory not in self.kernel.locals and known:
            least = FIRST_READ_CODE if memory in self.mirrors else 1
            self.require(statement, "an output", reduce(Value.maximum, known), least)
        if memory in self.mirrors:
            if self.marks and memory == SHARED:
                mark = self.marks.at(statement.subject, statement.index, type.nbytes)
                codes = [mark if each is None else marked(each, mark) for each in codes]
            word = self._word(memory, type)
            ones = int.from_bytes(b"\1" * word.nbytes)
            values = (b.constant(word, 0) if x is None else x.convert(word) * ones for x in codes)
            b.emit(
                cube_nodes.Write(
                    self.mirrors[memory], statement.index, tuple(x.operand for x in values)
                )
            )

    def _with_marks(self, copy: cube_nodes.Copy | cube_nodes.BoxCopy) -> Statement:
        if isinstance(copy, cube_nodes.Copy):
            ends = [(copy.source == SHARED, copy.source_offset)]
            ends.append((copy.target == SHARED, copy.target_offset))
        else:
            ends = [(not copy.barrier, copy.address), (bool(copy.barrier), copy.address)]
        marks = (self.marks.at(copy.subject if is_shared else (), at) for is_shared, at in ends)
        return replace(copy, probes=(self.mark_copy(*(x.operand for x in marks)), *copy.probes))

    def body(self, statements: list[Statement]) -> None:
        for statement in statements:
            self.b.site = statement.site
            if not walk.bodies(statement):
                self.statement(statement)
                continue
            if isinstance(statement, nodes.If) and statement.is_users:
                self.require(statement, "a branch", self.code(statement.condition))
            self.b.statements.append(twin := walk.hollow(statement))
            for inner, target in zip(walk.bodies(statement), walk.bodies(twin), strict=True):
                with self.b.inside(target):
                    self.body(inner)

    def _result(self, statement: nodes.Compute) -> Value | None:
        b, name, arguments = self.b, statement.operation, statement.arguments
        if (code := self.code(*arguments)) is None:
            return None
        values, codes = (
            [Value(b, each) for each in arguments],
            [self.code_or_zero(x) for x in arguments],
        )
        if name == "select":
            return values[0].select(*codes[1:]).maximum(codes[0])
        if name in ("and", "or") and arguments[0].type.kind == "b":
            # A defined operand may settle it.
            x, y = (
                (~v if name == "and" else v) & c.equals(0)
                for v, c in zip(values, codes, strict=True)
            )
            return (x | y).select(0, code)
        return code

    def statement(self, statement: Statement) -> None:
        b, code = self.b, None
        match statement:
            case nodes.Compute():
                code = self._result(statement)
            case nodes.Declare(variable, value) if variable in self.doubtful:
                self.variables[variable] = b.variable(U8, self.code_or_zero(value))
            case nodes.Assign(variable, value) if variable in self.doubtful:
                self.variables[variable].set(self.code_or_zero(value))
            case cube_nodes.Read(results, memory, index):
                self.require(statement, "an address", self.code(index))
                if memory in self.mirrors:
                    self.codes.update(
                        zip(
                            results,
                            self.load(statement, results[0].type, len(results)),
                            strict=True,
                        )
                    )
            case cube_nodes.Write(_, index, values):
                self.require(statement, "an address", self.code(index))
                self.store(statement, values[0].type, [self.code(each) for each in values])
            case cube_nodes.Update(result, operation, memory, index, values):
                self.require(statement, "an address", self.code(index))
                if memory in self.mirrors:
                    (self.codes[result],) = self.load(statement, result.type, 1)
                if values:
                    inputs = values if operation == "swap" else (result, *values)
                    self.store(statement, result.type, [self.code(*inputs)])
            case cube_nodes.Exchange(_, value, source) if (own := self.code(value)) is not None:
                sent = own.operand
                moved = b.define(U8, lambda result: cube_nodes.Exchange(result, sent, source))
                code = moved.maximum(self.code_or_zero(source))
            case cube_nodes.Ballot(_, value) | cube_nodes.Reduce(_, _, value):
                if (own := self.code(value)) is not None:
                    code = b.define(
                        U8, lambda result: cube_nodes.Reduce(result, "max", own.operand)
                    )
            case cube_nodes.MatrixProduct(fragments=fragments):
                statement = replace(
                    statement, codes=tuple(self.mirrors[each] for each in fragments)
                )
            case cube_nodes.Copy() | cube_nodes.BoxCopy() if self.marks and SHARED in self.mirrors:
                self.require(statement, "an operand", self.code(*walk.used(statement)))
                statement = self._with_marks(statement)
            case cube_nodes.Free():
                self.marks.renew(statement)
            case cube_nodes.Print() | cube_nodes.Spin() | cube_nodes.Probe():
                pass
            case _ if isinstance(statement, (*_CARRIERS, cube_nodes.Exchange)):
                code = self.code(*walk.used(statement))
            case cube_nodes.Check(condition, is_of_index=is_of_index):
                role = "an address" if is_of_index else "an assert, a divisor or a checked argument"
                self.require(statement, role, self.code(condition))
            case _:
                self.require(statement, "an operand", self.code(*walk.used(statement)))
        b.statements.append(statement)
        if code is not None:
            self.codes.update((each, code) for each in walk.defined(statement))
