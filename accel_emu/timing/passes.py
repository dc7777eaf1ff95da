"""The cost of a pass. Its engines form a pipeline, so the one with the most steps sets its time."""

import math
from collections.abc import Iterator

from accel_emu.layout.dtypes import BITS, byte_size
from accel_emu.layout.plan import Plan, live_reach
from accel_emu.machine.shape import Memory, plan_between
from accel_emu.machine.spec import ChipSpec
from accel_emu.machine.trace import Move
from accel_emu.tensor_unit.endings import Ending
from accel_emu.tensor_unit.flow import Flow
from accel_emu.timing.cost import Cost, Waste, chips_of, live_parts

_OVERLAPPED_COLUMNS = 16  # the Transpose engine has two buffers of so many


def _stages(flow: Flow) -> Iterator[tuple[Flow, Flow]]:
    """The stream before and after each stage, from the last."""
    while flow.earlier:
        yield flow.earlier, flow
        flow = flow.earlier


def _packet_bytes(flow: Flow) -> int:
    return byte_size(flow.dtype, flow.shape["packet"].size)


def _access_bytes(stream: Flow, plan: Plan, column: int) -> int:
    """What one read or write of DM takes of a packet. `column` has the stream's positions."""
    loops = (loop for nest in plan.nests[:1] for loop in nest.merged().loops)
    run = next((n for n, strides in loops if strides[column] == 1 >= strides[1 - column]), 1)
    packet = stream.shape["packet"]
    cells = packet.size if run >= live_reach(packet.digits) else math.gcd(run, packet.size)
    return byte_size(stream.dtype, cells)


def _port(spec: ChipSpec, flow: Flow) -> int:
    return spec.flit_bytes if flow.engine == "main" else spec.write_bytes


def _fetch_steps(spec: ChipSpec, before: Flow, after: Flow) -> tuple[int, int]:
    """Its reads, and the bytes in each."""
    plan = plan_between(before.shape, after.shape, "fetch")
    size = math.gcd(_access_bytes(after, plan, 0), _port(spec, after))
    return after.shape["time"].size * _packet_bytes(after) // size, size


def _commit_steps(spec: ChipSpec, stream: Flow, ending: Ending) -> int:
    size = min(max(_access_bytes(stream, ending.plan, 1), spec.write_bytes), _port(spec, stream))
    return stream.shape["time"].size * -(-_packet_bytes(stream) // size)


def _transpose_steps(before: Flow, after: Flow) -> int:
    taken, given = before.shape["time"].size, after.shape["time"].size
    if after.width > _OVERLAPPED_COLUMNS:
        return taken + given
    flits = after.width // (16 if BITS[after.dtype] == 4 else 8)
    matrices = max(1, taken // (live_reach(after.shape["packet"].digits) * flits))
    return max(taken, given) + min(taken, given) // matrices


def of_pass(spec: ChipSpec, ending: Ending, corner: int) -> Cost:
    steps, names = dict[str, int](), {after.stage for _, after in _stages(ending.flow)}
    startup, units, peak = spec.pass_cycles, [ending.flow.engine], 0.0
    commits = ending.flow.shape.memory is Memory.DM
    for before, after in _stages(ending.flow):
        if (name := after.stage) == "fetch":
            steps[name], size = _fetch_steps(spec, before, after)
        elif name == "switch":
            flits = -(-_packet_bytes(before) // spec.flit_bytes)
            steps[name] = after.width * before.shape["time"].size * flits
        elif name == "transpose":
            steps[name] = _transpose_steps(before, after)
        elif name in ("commit", "commit_view"):
            steps["commit"] = _commit_steps(spec, before, ending)
        elif "time" in after.shape.levels:
            steps[name] = after.shape["time"].size
        if name == "vector_inter_slice_reduce":
            startup += (after.width - 1) * spec.hop_cycles
        if name == "contract_outer":
            product = after.shape
            lanes = spec.clusters * max(spec.slice_counts) * spec.lanes
            peak = product.identity.cells * BITS[before.dtype] / 8 / (2 * spec.flit_bytes * lanes)
    if "vector_init" in names:
        startup, units = startup + spec.vector_cycles * commits, [*units, "vector"]
    if not commits and "sub" not in units:
        units.append("sub")  # which writes the register files
    chips, most = chips_of(ending.flow.shape, corner), max(steps.values())
    others = max(count for name, count in steps.items() if name != "fetch")
    slices = math.prod(len(live_parts(before.shape, level)) for level in ("cluster", "slice"))
    waste, port = None, _port(spec, ending.flow)
    if size < port and steps["fetch"] > others:
        best = startup + max(others, steps["fetch"] * size / port)
        remedy = f"make {port} bytes of each packet consecutive in DM"
        waste = Waste(f"fetches {size} bytes at a time", remedy, best)
    elif slices <= (whole := spec.clusters * max(spec.slice_counts)) // 2:
        best = startup + most * slices / whole
        waste = Waste(f"uses {slices} of {whole} slices", "spread its work over more", best)
    elif peak and (used := product["lane"].size) < spec.lanes:
        best = startup + most * used / spec.lanes
        waste = Waste(f"uses {used} of {spec.lanes} lanes", "give to_trf a wider `lane`", best)
    return Cost(startup + most, chips, tuple(units), False, startup, waste, peak / len(chips))


def of_copy(spec: ChipSpec, move: Move, corner: int) -> Cost:
    """A parallel copy or a memset, which `sub` writes a word at a time."""
    shape = move.target
    slices = math.prod(len(live_parts(shape, level)) for level in ("chip", "cluster", "slice"))
    steps = byte_size(move.dtype, move.plan.cells) / slices / spec.write_bytes
    return Cost(
        spec.pass_cycles + steps, chips_of(shape, corner), ("sub",), False, spec.pass_cycles
    )
