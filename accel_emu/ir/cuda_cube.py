"""Emits a cube kernel as CUDA C++, on the headers of cuda_kernels/.

The text has both forms of each TMA copy. Whoever compiles it defines HARDWARE and SPILLED first.
"""

from collections.abc import Callable, Iterator

from accel_emu.ir import convergence, cube_nodes, cuda, floats, nodes, walk
from accel_emu.ir.builder import Builder, Value
from accel_emu.ir.cube_nodes import COUNTS, CUBE, LANE, PLANE, SHARED, CubeKernel
from accel_emu.ir.cuda import define, lane, type_name
from accel_emu.ir.nodes import U32, Operand, Pointer, Statement, Type
from accel_emu.ir.reductions import round_to_tf32
from accel_emu.layout import dtypes

_BARRIER_BYTES = 32  # with the fields beside the hardware's own
_MOST_UNROLLED, _MOST_UNPOLLED = 16, 256
_INPUTS = {dtypes.f16: "F16, u32, f32", dtypes.bf16: "BF16, u32, f32", dtypes.i8: "I8, u16, i32"}


def room_bytes(kernel: CubeKernel) -> int:
    """A cube's shared memory, with its barriers."""
    return kernel.shared_bytes + -kernel.shared_bytes % 16 + _BARRIER_BYTES * len(kernel.barriers)


def _in_place(name: str, function: Callable[[Value], Value]) -> str:
    b = Builder()
    word = b.pointer()
    b.store(word, 0, function(b.load(U32, word, 0, 4)), 4)
    return cuda.emit_function(b.kernel, name)


def _headers(kernel: CubeKernel) -> Iterator[str]:
    yield f"#define ROOM_BYTES {room_bytes(kernel)}\n#define WIDE 0"
    yield '#include "planes.cuh"\n#include "tma.cuh"'
    if any(shape.tf32 for shape in kernel.maps):
        yield _in_place("round_to_tf32", round_to_tf32)
    if walk.contains(kernel.body, cube_nodes.FragmentPlace | cube_nodes.MatrixProduct):
        yield _in_place("widen_f16", lambda bits: floats.widen(bits, dtypes.f16))
        yield _in_place("widen_bf16", lambda bits: floats.widen(bits, dtypes.bf16))
        yield '#include "mma.cuh"'


def emit(kernel: CubeKernel) -> str:
    lines = [*_headers(kernel), "struct Arguments {"]
    lines += [f"  Map<{shape.axes}> map{number};" for number, shape in enumerate(kernel.maps)]
    lines += [
        f"  Launch launch;\n  u64 words[{len(kernel.parameters)}];\n}};",
        f'extern "C" __global__ void __launch_bounds__({kernel.units})',
        "run(const __grid_constant__ Arguments arguments) {",
        "  Cube cube(arguments.launch);",
        f"  u8* const {SHARED.name} = cube.shared;",
        f"  Barrier* const barriers = uninitialised_barriers(cube, {len(kernel.barriers)});",
        f"  const i32 {LANE.name} = threadIdx.x % 32, {PLANE.name} = threadIdx.x / 32;",
        "  u64 spinning_since = 0;",
    ]
    for number, parameter in enumerate(kernel.parameters):
        word = f"arguments.words[{number}]"
        if isinstance(parameter, Pointer):
            lines.append(f"  u8* const {parameter.name} = (u8*){word};")
        else:
            bits = f"bitcast<{type_name(parameter.type)}>((u{parameter.type.bits}){word})"
            lines.append(f"  {define(parameter, bits)}")
    x, y, _ = (count.name for count in COUNTS)
    places = f"cube.number % {x}", f"cube.number / {x} % {y}", f"cube.number / {x} / {y}"
    lines += [f"  {define(*each)}" for each in zip(CUBE, places, strict=True)]
    lines += [f"  alignas(16) u8 {p.name}[{t.nbytes * n}];" for p, (t, n) in kernel.locals.items()]
    return "\n".join([*lines, *_Emitter(kernel).block(convergence.with_masks(kernel)), "}", ""])


def _listed(*operands: Operand) -> str:
    return "".join(f", {lane(operand)}" for operand in operands)


def _element(memory: Pointer, index: Operand, type: Type) -> str:
    return f"{memory.name} + (i64){lane(index)} * {type.nbytes}"


def alignment(nbytes: int) -> int:
    """That a vector of this size must have."""
    return min(16, nbytes & -nbytes)


class _Emitter(cuda.Emitter):
    def __init__(self, kernel: CubeKernel) -> None:
        self.kernel = kernel
        statements = walk.flatten(kernel.body)
        used = {register.name for each in statements for register in walk.used(each)}
        # An atomic can order other accesses only if some unit looks at what one gave.
        self.is_ordered = any(
            isinstance(each, cube_nodes.Update) and each.is_visible and each.result.name in used
            for each in statements
        )

    def _access(self, memory: Pointer, type: Type) -> int:
        return type.bits // 8 if memory in self.kernel.locals else alignment(type.nbytes)

    def statement(self, statement: Statement) -> Iterator[str]:
        match statement:
            case cube_nodes.Read(results, memory, index):
                item, name = results[0].type, f"{results[0].name}s"
                whole = f"Lanes<{type_name(item)}, {len(results)}>"
                aligned = self._access(memory, item.vector(len(results)))
                at = _element(memory, index, item)
                yield f"const auto {name} = load<{whole}, {aligned}>({at});"
                yield from (define(each, f"{name}.at[{n}]") for n, each in enumerate(results))
            case cube_nodes.Write(memory, index, values):
                type = values[0].type.vector(len(values))
                whole = cuda.from_lanes(type, [lane(each) for each in values])
                at = _element(memory, index, values[0].type)
                yield f"store<{self._access(memory, type)}>({at}, {whole});"
            case cube_nodes.Update(result, operation, memory, index, values, is_visible):
                at = f"({type_name(result.type)}*)({_element(memory, index, result.type)})"
                fence = "__threadfence_block();" if memory == SHARED else "__threadfence();"
                fence *= self.is_ordered and is_visible
                yield fence + define(result, f"atomic_{operation}({at}{_listed(*values)})") + fence
            case cube_nodes.Check(condition, fault, facts):
                yield f"if (!{lane(condition)}) return cube.fail({fault}{_listed(*facts)});"
            case cube_nodes.Print(text, values):
                yield f"cube.print({text}{_listed(*values)});"
            case cube_nodes.SyncCube():
                yield "__barrier_sync(0);"
            case cube_nodes.Spin(place, changed):
                yield f"if (!cube.spin({place}, {lane(changed)}, spinning_since)) return;"
            case cube_nodes.FragmentPlace((row, column), role, columns, element):
                at = f"place_in_{role}({lane(element)}, {columns})"
                yield f"{define(row, at + '.row')} {define(column, at + '.column')}"
            case cube_nodes.PlaneOperation(active=active) if active:
                yield self._across_lanes(statement, lane(active))
            case nodes.Loop(body, trips):
                if trips is not None and trips <= _MOST_UNROLLED:
                    yield "#pragma unroll"
                yield from ("for (;;) {", *self.block(body))
                if trips is None or trips > _MOST_UNPOLLED or walk.contains(body, nodes.Loop):
                    yield "  if (cube.must_stop()) return cube.abandon();"
                yield "}"
            case _:
                yield from self._asynchronous(statement)

    def _across_lanes(self, statement: Statement, active: str) -> str:
        match statement:
            case cube_nodes.Ballot(result, condition):
                return define(result, f"__ballot_sync({active}, {lane(condition)})")
            case cube_nodes.Exchange(result, value, source):
                return define(result, f"exchanged({active}{_listed(value, source)})")
            case cube_nodes.Reduce(result, operation, value):
                name, joined = (
                    type_name(value.type),
                    cuda.operation(operation, value.type, "x", "y"),
                )
                join = f"[]({name} x, {name} y) {{ return ({name})({joined}); }}"
                return define(result, f"reduced({active}, {lane(value)}, {join})")
            case cube_nodes.MatrixProduct(dtype, rows, columns, fragments):
                names = ", ".join(each.name for each in fragments)
                return f"multiply<{_INPUTS[dtype]}, {rows}, {columns}>({names});"
        return f"__syncwarp({active});"

    def _asynchronous(self, statement: Statement) -> Iterator[str]:
        match statement:
            case cube_nodes.BarrierOperation(result, "count", barrier):
                yield define(result, f"barriers[{lane(barrier)}].count")
            case cube_nodes.BarrierOperation(result, "expect" | "arrive" as name, barrier, amount):
                yield define(result, f"barriers[{lane(barrier)}].{name}({lane(amount)})")
            case cube_nodes.BarrierOperation(_, name, barrier, amount):
                yield f"barriers[{lane(barrier)}].{name}({lane(amount) * (name == 'init')});"
            case cube_nodes.Wait(place, barrier, parity):
                call = f"wait(cube, {place}{_listed(barrier, parity)})"
                yield f"if (!barriers[{lane(barrier)}].{call}) return;"
            case cube_nodes.Copy(kind, target, to, source, origin, nbytes, size, barrier):
                ends = f"{target.name} + {lane(to)}, {source.name} + {lane(origin)}, {lane(nbytes)}"
                if kind == "loose":
                    yield f"copy_loose<{lane(size)}>({ends});"
                else:
                    may_defer = f"<{int(target == SHARED != source)}>" * (kind == "held")
                    yield f"barriers[{lane(barrier)}].copy_{kind}{may_defer}({ends});"
            case cube_nodes.BoxCopy():
                yield from self._box(statement)
            case cube_nodes.StoreGroup("commit"):
                yield "commit_stores();"
            case cube_nodes.StoreGroup(operation, pending):
                yield f"wait_for_stores<{pending}, {int(operation == 'wait_read')}>();"
            case cube_nodes.Free():
                pass
            case cube_nodes.ProxyFence():
                yield "proxy_fence();"
            case _:
                yield from super().statement(statement)

    def _box(self, copy: cube_nodes.BoxCopy) -> Iterator[str]:
        shape, map = self.kernel.maps[copy.map], f"arguments.map{copy.map}"
        barrier = None if copy.barrier is None else f"barriers[{lane(copy.barrier)}]"
        box = ", ".join(f"(i64){lane(each)}" for each in (copy.address, *copy.box))
        rounding = "round_to_tf32(item);" * (shape.tf32 and barrier is not None)
        yield "#if HARDWARE"
        yield _instruction(copy, map, barrier)
        yield "#else"
        yield (
            f"{map}.copy<u{8 * shape.item}, {int(barrier is None)}>({SHARED.name}, {{{box}}}, "
            f"{shape.rows}, {shape.row_bytes}, [](u8* item) {{ {rounding} }});"
        )
        yield "#endif"
        if barrier:
            yield f"{barrier}.deliver({shape.rows * shape.row_bytes});"


def _instruction(copy: cube_nodes.BoxCopy, map: str, barrier: str | None) -> str:
    """PTX takes coordinates and offsets innermost first."""
    operands = [
        f'"l"({map}.descriptor)',
        f'"r"(shared_address({SHARED.name} + {lane(copy.address)}))',
    ]

    def numbered(constraint: str, values: list[str]) -> str:
        first = len(operands)
        operands.extend(f'"{constraint}"({value})' for value in values)
        return ", ".join(f"%{first + n}" for n in range(len(values)))

    tensor = f"[%0, {{{numbered('r', [lane(each) for each in copy.coordinates[::-1]])}}}]"
    text = f"cp.async.bulk.tensor.{len(copy.coordinates)}d"
    if barrier is None:
        text += f".global.shared::cta.bulk_group {tensor}, [%1]"
    else:
        mode = ".im2col" * bool(copy.offsets)
        text += f'." LOAD_SPACE ".global{mode}.mbarrier::complete_tx::bytes'
        text += f" [%1], {tensor}, [{numbered('r', [f'{barrier}.address()'])}]"
        if copy.offsets:
            text += f", {{{numbered('h', [f'(u16){lane(each)}' for each in copy.offsets[::-1]])}}}"
    return f'asm volatile("{text};" :: {", ".join(operands)} : "memory");'
