"""Emits a kernel as LLVM IR: `void run(i64* words)`.

The words are the first work item, the item to stop at, and then the parameters.
"""

import itertools
import json
import struct

from accel_emu.ir import nodes
from accel_emu.ir.nodes import I64, Constant, Kernel, Operand, Pointer, Register, Type
from accel_emu.ir.ops import OPERATIONS, template

ENTRY = "run"


def emit(kernel: Kernel) -> str:
    out = _Emitter()
    first, end = Register(I64, "first"), Register(I64, "end")
    for index, parameter in enumerate([first, end, *kernel.parameters]):
        word = out.temporary(f"getelementptr i64, ptr %words, i64 {index}")
        kind = "ptr" if isinstance(parameter, Pointer) else "i64"
        out.line(f"%{parameter.name} = load {kind}, ptr {word}, align 1")
    for pointer, nbytes in kernel.locals.items():
        out.line(f"%{pointer.name} = alloca [{nbytes} x i8], align 64")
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
            "declare void @llvm.prefetch.p0(ptr, i32, i32, i32)",
            'attributes #0 = { "no-builtins" }',
            "!0 = !{i32 1}",
        ]
    )


def _type(type: Type) -> str:
    scalar = {32: "float", 64: "double"}[type.bits] if type.kind == "f" else f"i{type.bits}"
    return scalar if type.lanes == 1 else f"<{type.lanes} x {scalar}>"


def _operand(operand: Operand) -> str:
    if not isinstance(operand, Constant):
        return f"%{operand.name}"
    type, value = operand
    if type.kind == "f":
        exact = struct.unpack("f", struct.pack("f", value))[0] if type.bits == 32 else value
        text = "0x" + struct.pack(">d", exact).hex()
    else:
        text = str(int(value) % (1 << type.bits))
    if type.lanes == 1:
        return text
    return "<" + ", ".join([f"{_type(type.vector(1))} {text}"] * type.lanes) + ">"


def _typed(operand: Operand) -> str:
    return f"{_type(operand.type)} {_operand(operand)}"


def _conversion(source: Type, target: Type) -> str:
    grows = target.bits > source.bits
    if source.kind == "f":
        return {"f": "fpext" if grows else "fptrunc", "i": "fptosi", "u": "fptoui"}[target.kind]
    if target.kind == "f":
        return "sitofp" if source.kind == "i" else "uitofp"
    if target.bits == source.bits:
        return "bitcast"
    return ("sext" if source.kind == "i" else "zext") if grows else "trunc"


class _Emitter:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.streams = False
        self._block = "entry"
        self._numbers = itertools.count()

    def line(self, text: str) -> None:
        self.lines.append(f"  {text}")

    def temporary(self, text: str) -> str:
        name = f"%t{next(self._numbers)}"
        self.line(f"{name} = {text}")
        return name

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self._block = label

    def address(self, pointer: Pointer, offset: Operand) -> str:
        return self.temporary(f"getelementptr i8, ptr %{pointer.name}, {_typed(offset)}")

    def statement(self, statement: nodes.Statement) -> None:
        if statement.site:
            self.line(f"; {json.dumps(str(statement.site))}")
        match statement:
            case nodes.Compute(result, name, arguments):
                type = arguments[-1].type
                text = template(OPERATIONS[name].llvm, type.kind).format(
                    *map(_operand, arguments), t=_type(type), b=_type(Type("b", 1, type.lanes))
                )
                self.line(f"%{result.name} = {text}")
            case nodes.Convert(result, value):
                how = _conversion(value.type, result.type)
                converted = self.temporary(f"{how} {_typed(value)} to {_type(result.type)}")
                # A float past the integer's range would otherwise poison all that follows.
                self.line(f"%{result.name} = freeze {_type(result.type)} {converted}")
            case nodes.Bitcast(result, value):
                self.line(f"%{result.name} = bitcast {_typed(value)} to {_type(result.type)}")
            case nodes.Shuffle():
                self.shuffle(statement)
            case nodes.Load(result, pointer, offset, alignment):
                at = self.address(pointer, offset)
                self.line(
                    f"%{result.name} = load {_type(result.type)}, ptr {at}, align {alignment}"
                )
            case nodes.Store(pointer, offset, value, alignment, streaming):
                at = self.address(pointer, offset)
                hint = ", !nontemporal !0" if streaming else ""
                self.line(f"store {_typed(value)}, ptr {at}, align {alignment}{hint}")
                self.streams |= streaming
            case nodes.AtomicXor(pointer, offset, value):
                at = self.address(pointer, offset)
                self.temporary(f"atomicrmw xor ptr {at}, {_typed(value)} monotonic")
            case nodes.Prefetch(pointer, offset):
                at = self.address(pointer, offset)
                self.line(f"call void @llvm.prefetch.p0(ptr {at}, i32 0, i32 2, i32 1)")
            case nodes.For():
                self.loop(statement)
            case nodes.If():
                self.branch(statement)
            case _:
                raise TypeError(f"no LLVM form for {statement}")

    def shuffle(self, shuffle: nodes.Shuffle) -> None:
        scalar = _type(shuffle.result.type.vector(1))
        lanes = shuffle.values[0].type.lanes

        def pick(left: str, right: str, width: int, picks: list[int]) -> str:
            vector = f"<{width} x {scalar}>"
            mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {each}' for each in picks)}>"
            return self.temporary(f"shufflevector {vector} {left}, {vector} {right}, {mask}")

        parts = [
            self.temporary(f"bitcast {_typed(value)} to <{lanes} x {scalar}>")
            for value in shuffle.values
        ]
        while len(parts) > 2:
            parts += ["poison"] * (len(parts) % 2)
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [pick(left, right, lanes, list(range(2 * lanes))) for left, right in pairs]
            lanes *= 2
        picked = pick(parts[0], [*parts, "poison"][1], lanes, list(shuffle.picks))
        source = f"<{len(shuffle.picks)} x {scalar}> {picked}"
        self.line(f"%{shuffle.result.name} = bitcast {source} to {_type(shuffle.result.type)}")

    def loop(self, loop: nodes.For) -> None:
        name, before = loop.counter.name, self._block
        self.line(f"br label %{name}.test")
        self.start(f"{name}.test")
        start = _operand(loop.start)
        self.line(f"%{name} = phi i64 [{start}, %{before}], [%{name}.next, %{name}.step]")
        more = self.temporary(f"icmp slt i64 %{name}, {_operand(loop.stop)}")
        self.line(f"br i1 {more}, label %{name}.body, label %{name}.done")
        self.arm(f"{name}.body", loop.body, f"{name}.step")
        self.start(f"{name}.step")
        self.line(f"%{name}.next = add nsw i64 %{name}, {loop.step}")
        self.line(f"br label %{name}.test")
        self.start(f"{name}.done")

    def branch(self, branch: nodes.If) -> None:
        name = f"if{next(self._numbers)}"
        self.line(f"br {_typed(branch.condition)}, label %{name}.then, label %{name}.else")
        self.arm(f"{name}.then", branch.then, f"{name}.done")
        self.arm(f"{name}.else", branch.otherwise, f"{name}.done")
        self.start(f"{name}.done")

    def arm(self, label: str, body: list[nodes.Statement], after: str) -> None:
        self.start(label)
        for statement in body:
            self.statement(statement)
        self.line(f"br label %{after}")
