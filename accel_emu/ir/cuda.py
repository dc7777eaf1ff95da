"""Emits a kernel as CUDA C++. The first argument word is the number of work items."""

import re
import struct
from collections.abc import Iterator

from accel_emu.ir import nodes
from accel_emu.ir.nodes import Constant, Kernel, Operand, Pointer, Register, Type
from accel_emu.ir.ops import OPERATIONS, template


def emit(kernel: Kernel) -> str:
    lines = [
        '#include "lanes.cuh"',
        f"struct Arguments {{ i64 words[{1 + len(kernel.parameters)}]; }};",
        'extern "C" __global__ void run(const Arguments arguments) {',
    ]
    for index, parameter in enumerate(kernel.parameters, 1):
        word = f"arguments.words[{index}]"
        if isinstance(parameter, Pointer):
            lines.append(f"  u8* const {parameter.name} = (u8*){word};")
        else:
            lines.append(f"  const i64 {parameter.name} = {word};")
    lines += [f"  alignas(16) u8 {p.name}[{nbytes}];" for p, nbytes in kernel.locals.items()]
    item = kernel.item.name
    lines += [
        f"  for (i64 {item} = first_item(); {item} < arguments.words[0]; {item} += item_step()) {{",
        *(f"  {line}" for line in Emitter().block(kernel.body)),
        "  }",
        "}",
    ]
    return "\n".join(lines) + "\n"


def emit_function(kernel: Kernel, name: str) -> str:
    """One work item's body as a device function, for a hand-written kernel to call."""
    parameters = ", ".join(
        f"{'u8*' if isinstance(each, Pointer) else 'i64'} {each.name}" for each in kernel.parameters
    )
    head = ['#include "lanes.cuh"', f"__device__ __forceinline__ void {name}({parameters}) {{"]
    return "\n".join([*head, *Emitter().block(kernel.body), "}", ""])


def scalar_type(type: Type) -> str:
    return "bool" if type.kind == "b" else f"{type.kind}{type.bits}"


def type_name(type: Type) -> str:
    return scalar_type(type) if type.lanes == 1 else f"Lanes<{scalar_type(type)}, {type.lanes}>"


def lane(operand: nodes.Base, number: int = 0) -> str:
    if isinstance(operand, Pointer):
        return operand.name
    if not isinstance(operand, Constant):
        return operand.name if operand.type.lanes == 1 else f"{operand.name}.at[{number}]"
    type, value = operand
    value = value[number] if isinstance(value, tuple) else value
    if type.kind == "f":
        bits = struct.pack({32: ">f", 64: ">d"}[type.bits], value).hex()
        return f"bitcast<{scalar_type(type)}>((u{type.bits})0x{bits}ull)"
    return f"({scalar_type(type)}){int(value) % (1 << type.bits)}ull"


def from_lanes(type: Type, lanes: list[str]) -> str:
    listed = ", ".join(f"({scalar_type(type)})({each})" for each in lanes)
    return listed if type.lanes == 1 else f"{type_name(type)}{{{{{listed}}}}}"


def _whole(operand: Operand) -> str:
    if isinstance(operand, Constant):
        return from_lanes(operand.type, [lane(operand, n) for n in range(operand.type.lanes)])
    return operand.name


def define(result: Register, value: str | list[str]) -> str:
    text = value if isinstance(value, str) else from_lanes(result.type, value)
    return f"const {type_name(result.type)} {result.name} = {text};"


def operation(name: str, type: Type, *arguments: str) -> str:
    return template(OPERATIONS[name].cuda, type.kind).format(*arguments, u=f"u{max(32, type.bits)}")


class Emitter:
    def block(self, body: list[nodes.Statement]) -> Iterator[str]:
        for statement in body:
            if site := statement.site:
                # ptxas reads no escapes in a file's name.
                name = re.sub(r"[^\w ./:<>-]", "_", site.file, flags=re.ASCII)
                yield f'#line {site.line} "{name}"'
            yield from (f"  {line}" for line in self.statement(statement))

    def statement(self, statement: nodes.Statement) -> Iterator[str]:
        match statement:
            case nodes.Compute(result, name, arguments):
                type = arguments[-1].type
                lanes = [[lane(each, n) for each in arguments] for n in range(type.lanes)]
                yield define(result, [operation(name, type, *each) for each in lanes])
            case nodes.Convert(result, value):
                yield define(result, [lane(value, n) for n in range(value.type.lanes)])
            case nodes.Bitcast(result, value):
                yield define(result, f"bitcast<{type_name(result.type)}>({_whole(value)})")
            case nodes.Shuffle(result, values, picks):
                width = values[0].type.lanes
                yield define(result, [lane(values[pick // width], pick % width) for pick in picks])
            case nodes.Load(result, pointer, offset, alignment, None):
                at = f"{lane(pointer)} + {lane(offset)}"
                yield define(result, f"load<{type_name(result.type)}, {alignment}>({at})")
            case nodes.Store(pointer, offset, value, alignment, _, None):
                yield f"store<{alignment}>({lane(pointer)} + {lane(offset)}, {_whole(value)});"
            case nodes.Atomic(result, name, pointer, offset, values):
                at = f"({type_name(result.type)}*)({lane(pointer)} + {lane(offset)})"
                yield define(result, f"atomic_{name}({', '.join([at, *map(lane, values)])})")
            case nodes.Prefetch():
                pass  # other warps hide the latency
            case nodes.Declare(variable, value):
                yield f"{type_name(variable.type)} {variable.name} = {_whole(value)};"
            case nodes.Assign(variable, value):
                yield f"{variable.name} = {_whole(value)};"
            case _:
                yield from self.control(statement)

    def control(self, statement: nodes.Statement) -> Iterator[str]:
        match statement:
            case nodes.For(counter, start, stop, step, body):
                i = counter.name
                yield f"for (i64 {i} = {lane(start)}; {i} < {lane(stop)}; {i} += {step}) {{"
                yield from self.block(body)
                yield "}"
            case nodes.If(condition, then, otherwise):
                yield f"if ({lane(condition)}) {{"
                yield from self.block(then)
                if otherwise:
                    yield "} else {"
                    yield from self.block(otherwise)
                yield "}"
            case nodes.Block(label, body):
                yield from ("{", *self.block(body), f"}} {label}:;")
            case nodes.Leave(label):
                yield f"goto {label};"
            case nodes.Loop(body):
                yield from ("for (;;) {", *self.block(body), "}")
            case _:
                raise TypeError(f"no CUDA form for {statement}")
