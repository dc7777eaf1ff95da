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
        *(f"  {line}" for line in _block(kernel.body)),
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
    return "\n".join([*head, *_block(kernel.body), "}", ""])


def _scalar(type: Type) -> str:
    return "bool" if type.kind == "b" else f"{type.kind}{type.bits}"


def _type(type: Type) -> str:
    return _scalar(type) if type.lanes == 1 else f"Lanes<{_scalar(type)}, {type.lanes}>"


def _lane(operand: Operand, lane: int = 0) -> str:
    if not isinstance(operand, Constant):
        return operand.name if operand.type.lanes == 1 else f"{operand.name}.at[{lane}]"
    type, value = operand
    if type.kind == "f":
        bits = struct.pack({32: ">f", 64: ">d"}[type.bits], value).hex()
        return f"bitcast<{_scalar(type)}>((u{type.bits})0x{bits}ull)"
    return f"({_scalar(type)}){int(value) % (1 << type.bits)}ull"


def _from_lanes(type: Type, lanes: list[str]) -> str:
    listed = ", ".join(f"({_scalar(type)})({lane})" for lane in lanes)
    return listed if type.lanes == 1 else f"{_type(type)}{{{{{listed}}}}}"


def _whole(operand: Operand) -> str:
    if isinstance(operand, Constant):
        return _from_lanes(operand.type, [_lane(operand)] * operand.type.lanes)
    return operand.name


def _define(result: Register, value: str | list[str]) -> str:
    text = value if isinstance(value, str) else _from_lanes(result.type, value)
    return f"const {_type(result.type)} {result.name} = {text};"


def _block(body: list[nodes.Statement]) -> Iterator[str]:
    for statement in body:
        if site := statement.site:
            # ptxas reads no escapes in a file's name.
            name = re.sub(r"[^\w ./:<>-]", "_", site.file, flags=re.ASCII)
            yield f'#line {site.line} "{name}"'
        yield from (f"  {line}" for line in _statement(statement))


def _statement(statement: nodes.Statement) -> Iterator[str]:
    match statement:
        case nodes.Compute(result, name, arguments):
            type = arguments[-1].type
            text = template(OPERATIONS[name].cuda, type.kind)
            lanes = [
                text.format(*(_lane(each, lane) for each in arguments), u=f"u{max(32, type.bits)}")
                for lane in range(type.lanes)
            ]
            yield _define(result, lanes)
        case nodes.Convert(result, value):
            yield _define(result, [_lane(value, lane) for lane in range(value.type.lanes)])
        case nodes.Bitcast(result, value):
            yield _define(result, f"bitcast<{_type(result.type)}>({_whole(value)})")
        case nodes.Shuffle(result, values, picks):
            width = values[0].type.lanes
            yield _define(result, [_lane(values[pick // width], pick % width) for pick in picks])
        case nodes.Load(result, pointer, offset, alignment):
            at = f"{pointer.name} + {_lane(offset)}"
            yield _define(result, f"load<{_type(result.type)}, {alignment}>({at})")
        case nodes.Store(pointer, offset, value, alignment):
            yield f"store<{alignment}>({pointer.name} + {_lane(offset)}, {_whole(value)});"
        case nodes.AtomicXor(pointer, offset, value):
            at = f"({_type(value.type)}*)({pointer.name} + {_lane(offset)})"
            yield f"atomicXor({at}, {_lane(value)});"
        case nodes.Prefetch():
            pass  # other warps hide the latency
        case nodes.For(counter, start, stop, step, body):
            name = counter.name
            yield f"for (i64 {name} = {_lane(start)}; {name} < {_lane(stop)}; {name} += {step}) {{"
            yield from _block(body)
            yield "}"
        case nodes.If(condition, then, otherwise):
            yield f"if ({_lane(condition)}) {{"
            yield from _block(then)
            if otherwise:
                yield "} else {"
                yield from _block(otherwise)
            yield "}"
        case _:
            raise TypeError(f"no CUDA form for {statement}")
