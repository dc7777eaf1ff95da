"""Emits a kernel as LLVM IR: `void run(i64* words)`.

The words are the first work item, the item to stop at, and then the parameters.
"""

import itertools
import json
import struct

from accel_emu.ir import nodes
from accel_emu.ir.nodes import I64, Base, Constant, Kernel, Operand, Pointer, Register, Type
from accel_emu.ir.ops import OPERATIONS, template

ENTRY = "run"
_ATOMICS = {"swap": "xchg", "fadd": "fadd", "umin": "umin", "umax": "umax"}


def emit(kernel: Kernel) -> str:
    out = _Emitter(kernel)
    first, end = Register(I64, "first"), Register(I64, "end")
    for index, parameter in enumerate([first, end, *kernel.parameters]):
        word = out.temporary(f"getelementptr i64, ptr %words, i64 {index}")
        kind = "ptr" if isinstance(parameter, Pointer) else "i64"
        out.line(f"%{parameter.name} = load {kind}, ptr {word}, align 1")
    for pointer, nbytes in kernel.locals.items():
        out.line(f"%{pointer.name} = alloca [{nbytes} x i8], align 64")
    for name, variable in kernel.variables.items():
        out.line(f"%{name}.slot = alloca {_type(variable.type)}")
    out.statement(nodes.For(kernel.item, first, end, 1, kernel.body))
    if out.streams:
        out.line("fence seq_cst")  # streaming stores are otherwise unordered
    return "\n".join(
        [
            f"define void @{ENTRY}(ptr %words) nounwind #0 {{",
            "entry:",
            *out.lines,
            "  ret void",
            "}",
            *out.declarations,
            'attributes #0 = { "no-builtins" }',
            "!0 = !{i32 1}",
            '!1 = !{!"branch_weights", i32 1, i32 100000}',
        ]
    )


def _type(type: Type) -> str:
    scalar = {32: "float", 64: "double"}[type.bits] if type.kind == "f" else f"i{type.bits}"
    return scalar if type.lanes == 1 else f"<{type.lanes} x {scalar}>"


def _constant(constant: Constant) -> str:
    type, value = constant
    if type.lanes > 1:
        scalar = type.vector(1)
        if not isinstance(value, tuple):
            return f"splat ({_type(scalar)} {_constant(Constant(scalar, value))})"
        return f"<{', '.join(f'{_type(scalar)} {each % (1 << type.bits)}' for each in value)}>"
    assert not isinstance(value, tuple)
    if type.kind != "f":
        return str(int(value) % (1 << type.bits))
    exact = struct.unpack("f", struct.pack("f", value))[0] if type.bits == 32 else value
    return "0x" + struct.pack(">d", exact).hex()


def _conversion(source: Type, target: Type) -> str:
    grows = target.bits > source.bits
    if source.kind == "f":
        return {"f": "fpext" if grows else "fptrunc", "i": "fptosi", "u": "fptoui"}[target.kind]
    if target.kind == "f":
        return "sitofp" if source.kind == "i" else "uitofp"
    return ("sext" if source.kind == "i" else "zext") if grows else "trunc"


class _Emitter:
    def __init__(self, kernel: Kernel) -> None:
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self.streams = False
        self._variables = kernel.variables
        self._aliases: dict[str, str] = {}
        self._block = "entry"
        self._numbers = itertools.count()

    def line(self, text: str) -> None:
        self.lines.append(f"  {text}")

    def temporary(self, text: str) -> str:
        name = f"%t{next(self._numbers)}"
        self.line(f"{name} = {text}")
        return name

    def define(self, result: Register, text: str) -> None:
        if result.name in self._variables:
            self.alias(result, self.temporary(text))
        else:
            self.line(f"%{result.name} = {text}")

    def alias(self, result: Register, value: str) -> None:
        if result.name in self._variables:
            self.line(f"store {_type(result.type)} {value}, ptr %{result.name}.slot")
        else:
            self._aliases[result.name] = value

    def operand(self, operand: Operand) -> str:
        if isinstance(operand, Constant):
            return _constant(operand)
        if operand.name in self._variables:
            return self.temporary(f"load {_type(operand.type)}, ptr %{operand.name}.slot")
        return self._aliases.get(operand.name) or f"%{operand.name}"

    def typed(self, operand: Operand) -> str:
        return f"{_type(operand.type)} {self.operand(operand)}"

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self._block = label

    def fall_into(self, label: str) -> None:
        self.line(f"br label %{label}")
        self.start(label)

    def pointer(self, base: Base) -> str:
        if isinstance(base, Pointer):
            return f"%{base.name}"
        return self.temporary(f"inttoptr {self.typed(base)} to ptr")

    def address(self, base: Base, offset: Operand, item: Type | None = None) -> str:
        unit = _type(item.vector(1)) if item and offset.type.lanes > 1 else "i8"
        return self.temporary(
            f"getelementptr {unit}, ptr {self.pointer(base)}, {self.typed(offset)}"
        )

    def statement(self, statement: nodes.Statement) -> None:
        match statement:
            case nodes.Compute(result, "copy", (value,)):
                self.alias(result, self.operand(value))
            case nodes.Convert(result, value) | nodes.Bitcast(result, value) if _type(
                value.type
            ) == _type(result.type):
                self.alias(result, self.operand(value))
            case nodes.Compute(result, name, arguments):
                type = arguments[-1].type
                text = template(OPERATIONS[name].llvm, type.kind).format(
                    *map(self.operand, arguments),
                    t=_type(type),
                    b=_type(Type("b", 1, type.lanes)),
                    x=f"%{result.name}",
                )
                *before, last = text.split("\n")
                self.lines += [f"  {line}" for line in before]
                self.define(result, last)
            case nodes.Assign(variable, value) | nodes.Declare(variable, value):
                self.line(f"store {self.typed(value)}, ptr %{variable.name}.slot")
            case nodes.Convert(result, value):
                how = _conversion(value.type, result.type)
                text = f"{how} {self.typed(value)} to {_type(result.type)}"
                if how.startswith("fpto"):  # a float past the range would poison all that follows
                    text = f"freeze {_type(result.type)} {self.temporary(text)}"
                self.define(result, text)
            case nodes.Bitcast(result, value):
                self.define(result, f"bitcast {self.typed(value)} to {_type(result.type)}")
            case nodes.Shuffle():
                self.shuffle(statement)
            case nodes.Extract(result, value, lane):
                self.define(result, f"extractelement {self.typed(value)}, {self.typed(lane)}")
            case nodes.Load():
                self.load(statement)
            case nodes.Store():
                self.store(statement)
            case nodes.Atomic():
                self.atomic(statement)
            case nodes.Prefetch(pointer, offset):
                at = self.address(pointer, offset)
                self.line(f"call void @llvm.prefetch(ptr {at}, i32 0, i32 2, i32 1)")
            case nodes.AddressOf(result, pointer):
                self.define(result, f"ptrtoint ptr %{pointer.name} to i64")
            case nodes.Call(result, function, arguments):
                words = ", ".join(map(self.typed, arguments))
                self.define(result, f"call i64 {self.pointer(function)}({words})")
            case _:
                self.control(statement)

    def masked(self, access: nodes.Load | nodes.Store, type: Type) -> tuple[str, str, str]:
        """The intrinsic, its address and alignment, and its mask.

        Declared in the form of LLVM 20, which later versions upgrade.
        """
        lanes, loads = type.lanes, isinstance(access, nodes.Load)
        at, vector = self.address(access.pointer, access.offset, type), _type(type)
        data = f"v{lanes}{'f' if type.kind == 'f' else 'i'}{type.bits}"
        if access.offset.type.lanes == 1:
            name, pointer = f"@llvm.masked.{'load' if loads else 'store'}.{data}.p0", "ptr"
        else:
            name = f"@llvm.masked.{'gather' if loads else 'scatter'}.{data}.v{lanes}p0"
            pointer = f"<{lanes} x ptr>"
        common = f"{pointer}, i32, <{lanes} x i1>"
        whole = (
            f"{vector} {name}({common}, {vector})" if loads else f"void {name}({vector}, {common})"
        )
        self.declarations[f"declare {whole}"] = None
        mask = self.typed(access.mask or Constant(Type("b", 1, lanes), 1))
        return name, f"{pointer} {at}, i32 {access.alignment}", mask

    def load(self, load: nodes.Load) -> None:
        type = _type(load.result.type)
        if load.mask is None and load.offset.type.lanes == 1:
            at = self.address(load.pointer, load.offset)
            self.define(load.result, f"load {type}, ptr {at}, align {load.alignment}")
            return
        name, at, mask = self.masked(load, load.result.type)
        self.define(load.result, f"call {type} {name}({at}, {mask}, {type} zeroinitializer)")

    def store(self, store: nodes.Store) -> None:
        value = self.typed(store.value)
        if store.mask is None and store.offset.type.lanes == 1:
            at = self.address(store.pointer, store.offset)
            hint = ", !nontemporal !0" if store.streaming else ""
            self.line(f"store {value}, ptr {at}, align {store.alignment}{hint}")
            self.streams |= store.streaming
            return
        name, at, mask = self.masked(store, store.value.type)
        self.line(f"call void {name}({value}, {at}, {mask})")

    def atomic(self, atomic: nodes.Atomic) -> None:
        type, name = atomic.result.type, atomic.operation
        at, values = self.address(atomic.pointer, atomic.offset), map(self.typed, atomic.values)
        if name == "load":
            text = f"load atomic {_type(type)}, ptr {at} seq_cst, align {type.nbytes}"
        elif name == "cas":
            pair = self.temporary(f"cmpxchg ptr {at}, {', '.join(values)} seq_cst seq_cst")
            text = f"extractvalue {{{_type(type)}, i1}} {pair}, 0"
        else:
            name = _ATOMICS.get(type.kind + name) or _ATOMICS.get(name, name)
            text = f"atomicrmw {name} ptr {at}, {next(values)} seq_cst"
        self.define(atomic.result, text)

    def shuffle(self, shuffle: nodes.Shuffle) -> None:
        scalar = _type(shuffle.result.type.vector(1))
        lanes = shuffle.values[0].type.lanes

        def pick(left: str, right: str, width: int, picks: list[int]) -> str:
            vector = f"<{width} x {scalar}>"
            listed = f"<{', '.join(f'i32 {each}' for each in picks)}>"
            mask = f"<{len(picks)} x i32> {listed if any(picks) else 'zeroinitializer'}"
            return self.temporary(f"shufflevector {vector} {left}, {vector} {right}, {mask}")

        parts = [
            self.temporary(f"insertelement <1 x {scalar}> poison, {self.typed(value)}, i32 0")
            if lanes == 1
            else self.operand(value)
            for value in shuffle.values
        ]
        while len(parts) > 2:
            parts += ["poison"] * (len(parts) % 2)
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [pick(left, right, lanes, list(range(2 * lanes))) for left, right in pairs]
            lanes *= 2
        picked = pick(parts[0], [*parts, "poison"][1], lanes, list(shuffle.picks))
        if len(shuffle.picks) == 1:
            picked = self.temporary(f"extractelement <1 x {scalar}> {picked}, i32 0")
        self.alias(shuffle.result, picked)

    def control(self, statement: nodes.Statement) -> None:
        name = f"b{next(self._numbers)}"
        match statement:
            case nodes.For():
                self.count(statement)
            case nodes.If(condition, then, otherwise, is_rare):
                targets = f"label %{name}.then, label %{name}.else" + ", !prof !1" * is_rare
                self.line(f"br {self.typed(condition)}, {targets}")
                self.arm(f"{name}.then", then, f"{name}.done")
                self.arm(f"{name}.else", otherwise, f"{name}.done")
                self.start(f"{name}.done")
            case nodes.Block(label, body):
                self.body(body)
                self.fall_into(f"{label}.end")
            case nodes.Leave(label):
                self.line(f"br label %{label}.end")
                self.start(f"{name}.dead")
            case nodes.Loop(body):
                self.line(f"br label %{name}")
                self.arm(name, body, name)
                self.start(f"{name}.dead")
            case nodes.Landing(number):
                self.fall_into(f"landing{number}")
            case nodes.Dispatch(value, count):
                type = _type(value.type)
                cases = " ".join(f"{type} {n}, label %landing{n}" for n in range(1, count + 1))
                self.line(f"switch {self.typed(value)}, label %{name} [{cases}]")
                self.start(name)
            case _:
                raise TypeError(f"no LLVM form for {statement}")

    def count(self, loop: nodes.For) -> None:
        name, before = loop.counter.name, self._block
        start, stop = self.operand(loop.start), self.operand(loop.stop)
        self.fall_into(f"{name}.test")
        self.line(f"%{name} = phi i64 [{start}, %{before}], [%{name}.next, %{name}.step]")
        more = self.temporary(f"icmp slt i64 %{name}, {stop}")
        self.line(f"br i1 {more}, label %{name}.body, label %{name}.done")
        self.arm(f"{name}.body", loop.body, f"{name}.step")
        self.start(f"{name}.step")
        self.line(f"%{name}.next = add nsw i64 %{name}, {loop.step}")
        self.line(f"br label %{name}.test")
        self.start(f"{name}.done")

    def body(self, statements: list[nodes.Statement]) -> None:
        site = None
        for statement in statements:
            if statement.site and statement.site != site:
                site = statement.site
                self.line(f"; {json.dumps(str(site))}")
            self.statement(statement)

    def arm(self, label: str, body: list[nodes.Statement], after: str) -> None:
        self.start(label)
        self.body(body)
        self.line(f"br label %{after}")
