"""Builds the function that runs cubes, one after another, each in rounds over its strands.

Its words are the workspace, the threads' control block, the first cube and the one to stop at (or
-1 to go on where it stopped), the grid's cubes, how many more to claim at a time, the kernel's
parameters and the maps' blocks. It returns when a cube is stuck; `strands.py` takes over there.
"""

from typing import NamedTuple

from accel_emu.backend.cpu.cubes import coroutines, flow, records
from accel_emu.backend.cpu.cubes.coroutines import Slot
from accel_emu.backend.cpu.cubes.lanes import MASK, uniform
from accel_emu.backend.cpu.cubes.lowering import Lowering
from accel_emu.backend.cpu.cubes.records import STRAND, Areas, Outcome, Status
from accel_emu.backend.cpu.cubes.workspace_code import WorkspaceCode
from accel_emu.ir import nodes, walk
from accel_emu.ir.builder import Builder, Value
from accel_emu.ir.cube_nodes import (
    COUNTS,
    CUBE,
    PLANE,
    PLANE_DIM,
    SHARED,
    UNDEFINED,
    WATCH,
    CubeKernel,
)
from accel_emu.ir.nodes import BOOL, I32, I64, U32, Kernel, Pointer, Type
from accel_emu.ir.records import Record, record_at
from accel_emu.ir.uniformity import Uniformity

_PATIENCE = 1024  # rounds for which busy spinners may keep all else waiting


class Frames(NamedTuple):
    """What Python needs to look into a workspace."""

    areas: Areas
    frame_bytes: int
    slots: list[list[Slot]]  # by point
    places: list[int]

    @property
    def nbytes(self) -> int:
        return self.areas.frames + self.areas.most_strands * self.frame_bytes


class _Scheduler:
    def __init__(self, kernel: CubeKernel) -> None:
        self.kernel, self.b = kernel, Builder("p")
        b, uniformity = self.b, Uniformity(kernel)
        suspends, splits = (
            walk.contains(kernel.body, flow.SUSPENDING),
            flow.may_split(kernel.body, uniformity),
        )
        areas = records.lay_out(kernel, suspends, splits)
        base, control, *self.bounds = (b.scalar() for _ in range(6))
        self.space = space = WorkspaceCode(b, base, control, areas, kernel.hooks)
        self.code = Lowering(space, kernel, uniformity, splits)
        self.frames = Frames(areas, 0, [], [])
        self._take_parameters()
        b.emit(work := nodes.Block(space.end, []))
        with b.inside(work.body):
            self._cubes(suspends)
        space.finish()

    def _take_parameters(self) -> None:
        b, code = self.b, self.code
        code.memories = {SHARED: self.space.base + self.space.areas.shared}
        for parameter in self.kernel.parameters:
            word = b.scalar()
            if isinstance(parameter, Pointer):
                code.memories[parameter] = word
            else:
                type = parameter.type
                code.values[parameter.name] = uniform(
                    word.convert(Type("u", type.bits)).bitcast(type)
                )
        if hooks := self.kernel.hooks:
            self.space.watch = code.lanes.at(code.values[WATCH.name], word)
            code.memories[UNDEFINED] = self.space.base + self.space.areas.check + hooks.undefined_at
        code.maps = [b.scalar() for _ in self.kernel.maps]

    def _cubes(self, suspends: bool) -> None:
        b, header, control = self.b, self.space.header, self.space.control
        first, stop, total, chunk = self.bounds
        resumes = first < 0
        cube = b.variable(I64, resumes.select(header.cube, first))
        end = b.variable(I64, resumes.select(header.end, stop))
        is_fresh = b.variable(BOOL, ~resumes)
        header.outcome, header.progressed = Outcome.FINISHED, 0
        with b.forever() as finished:
            with b.when(cube.get() >= end.get()):
                b.leave(finished, chunk.equals(0) | (control.stop > 0))
                with b.when(end.get() > 0):
                    b.atomic("add", I64, control.field("finished"), 0, 1)
                cube.set(b.atomic("add", I64, control.field("next"), 0, chunk))
                end.set((cube.get() + chunk).minimum(total))
                b.leave(finished, cube.get() >= total)
            header.cube, header.end = cube.get(), end.get()
            self._locate(cube.get())
            with b.when(is_fresh.get()):
                self.code.copies.begin_cube()
                self.space.hook("begin", cube.get(), self.code.memories[SHARED])
                if suspends:
                    self._begin_strands()
            if suspends:
                self._rounds()
            else:
                with b.loop(0, self.kernel.planes) as plane:
                    self._plane(plane, self._alive(plane), 0)
            self.code.copies.end_cube()
            self.space.hook("end")
            self.space.charge((flow.cost(self.kernel.body) + 8) * self.kernel.planes)
            cube.set(cube.get() + 1)
            is_fresh.set(1)

    def _locate(self, cube: Value) -> None:
        b, code = self.b, self.code
        width, height = (code.lanes.at(code.values[x.name], cube).convert(I64) for x in COUNTS[:2])
        place = [b.variable(I64, cube), b.variable(I64), b.variable(I64)]
        for here, above, extent in ((place[0], place[1], width), (place[1], place[2], height)):
            with b.when(here.get() >= extent):  # a division takes as long as a short plane
                quotient, rest = divmod(here.get(), extent)
                above.set(quotient)
                here.set(rest)
        for position, coordinate in zip(CUBE, place, strict=True):
            code.values[position.name] = uniform(coordinate.get().convert(I32))

    def _alive(self, plane: Value) -> Value:
        full = (1 << PLANE_DIM) - 1
        last = self.b.constant(U32, full >> -self.kernel.units % PLANE_DIM)
        return plane.equals(self.kernel.planes - 1).select(last, full)

    def _plane(self, plane: Value, alive: Value, stride: int, point: Value | None = None) -> None:
        """`stride` parts the local arrays of planes that are alive together."""
        code, at = self.code, self.space.base + self.space.areas.locals + plane * stride
        code.values[PLANE.name] = uniform(plane.convert(I32))
        for pointer, (type, count) in self.kernel.locals.items():
            code.memories[pointer] = at
            at = at + -(-type.nbytes * count * PLANE_DIM // 64) * 64
        if point is not None:
            self.b.emit(dispatch := nodes.Dispatch(point.operand, 0))
        self.b.emit(body := nodes.Block(self.b.name(), []))
        with self.b.inside(body.body):
            code.lower(alive.bitcast(MASK))
        self.b.site, self.body = None, body.body
        if point is not None:
            dispatch.count = len(code.points)

    def _strand(self, number: Value) -> Record:
        return record_at(STRAND, self.space.base + self.space.areas.strands, number)

    def _begin_strands(self) -> None:
        self.space.header.strands = self.kernel.planes
        with self.b.loop(0, self.kernel.planes) as plane:
            strand = self._strand(plane)
            strand.status, strand.plane, strand.alive = Status.READY, plane, self._alive(plane)
            strand.point = strand.is_apart = 0

    def _rounds(self) -> None:
        b, code, header, areas = self.b, self.code, self.space.header, self.space.areas
        frame, patience = b.variable(I64), b.variable(I64, _PATIENCE)
        with b.forever() as done:
            code.progress.set(0)
            with b.loop(0, header.strands) as number:
                strand = self._strand(number)
                with b.when(strand.status <= int(Status.SPINNING)), b.block() as parked:
                    code.strand.set(strand.address)
                    b.emit(locate := nodes.Block(b.name(), []))
                    self._plane(
                        strand.plane, strand.alive.convert(U32), areas.plane_bytes, strand.point
                    )
                    strand.status = Status.DONE
                    code.progress.set(1)
                slots, nbytes = coroutines.fill(b, self.body, code.points, frame, parked)
                with b.inside(locate.body):
                    frame.set(self.space.base + areas.frames + number * nbytes)
            self.frames = Frames(areas, nbytes, slots, code.places)
            spins = self._settle(done)
            header.progressed |= code.progress.get().convert(I64)
            patience.set(patience.get() - spins.convert(I64))
            with b.when(~code.progress.get() | (patience.get() < 0), is_rare=True):
                patience.set(_PATIENCE)
                self._unstick()

    def _settle(self, done: str) -> Value:
        """Ends the cube or a `sync_cube`, if it is time. Gives whether a strand spins."""
        b, header = self.b, self.space.header
        statuses, agrees, point = b.variable(I64), b.variable(BOOL, 1), b.variable(I64)
        with b.loop(0, header.strands) as number:
            strand = self._strand(number)
            with b.when(strand.status < int(Status.DONE)):
                is_alike = point.get().equals(0) | point.get().equals(strand.point)
                agrees.set(agrees.get() & is_alike & strand.blocked.equals(strand.alive))
                point.set(strand.point)
                statuses.set(statuses.get() | b.constant(I64, 1) << strand.status)
        b.leave(done, statuses.get().equals(0))
        with b.when(agrees.get() & statuses.get().equals(1 << Status.SYNCING)):
            self.code.progress.set(1)
            self.space.hook("sync")
            with b.loop(0, header.strands) as number:
                strand = self._strand(number)
                strand.status = (strand.status < int(Status.DONE)).select(0, strand.status)
        return (statuses.get() & 1 << Status.SPINNING) > 0

    def _unstick(self) -> None:
        b, header = self.b, self.space.header
        with b.block() as served:
            if self.kernel.barriers:
                with b.loop(0, header.strands) as number:
                    strand = self._strand(number)
                    with b.when(strand.status.equals(int(Status.WAITING))):
                        b.leave(served, self.code.copies.serve(strand.barrier))
            header.is_restless = self.code.progress.get()
            self.space.stop(Outcome.STUCK)


def build(kernel: CubeKernel) -> tuple[Kernel, Frames]:
    scheduler = _Scheduler(kernel)
    return scheduler.b.kernel, scheduler.frames
