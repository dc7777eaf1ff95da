"""The routines that make order: syncs, fences, atomics, and a cube's start and end."""

from accel_emu.check import divergence
from accel_emu.check.clocks import TIMES, Routine, bits, lanes, lowest
from accel_emu.check.state import (
    CUBE_LOCATIONS,
    GRID_LOCATIONS,
    LEDGER,
    MOST_EXPORTS,
    SHARED_LOCATIONS,
    WHOLE_PLANE,
    Hazard,
)
from accel_emu.ir.builder import Value
from accel_emu.ir.cube_nodes import PLANE_DIM
from accel_emu.ir.nodes import I64, U32
from accel_emu.ir.records import Record


def begin(r: Routine) -> None:
    (number, shared), b, launch, cube = r.take(2), r.b, r.launch, r.cube
    cube.number, cube.shared, cube.now = number, shared, 1
    cube.floor = 0
    r.fill(r.area("undefined"), launch.shared_bytes, -1)
    with b.when(launch.clear_bytes > 0):
        r.fill(r.area("slots"), launch.clear_bytes)
        with b.loop(0, launch.planes) as plane:
            r.fill(r.clock_in(r.number(0), plane), launch.width * 4)


def _gather(r: Routine) -> None:
    """Puts what any unit knows in the base clock."""
    with r.b.loop(0, r.launch.planes) as plane:
        with r.sharing(r.number(WHOLE_PLANE), plane) as (_, clock):
            r.join(r.area("base"), clock)
        r.publish(r.area("base"), r.number(WHOLE_PLANE), plane)
    r.fill(r.area("slots"), r.launch.planes * PLANE_DIM)
    r.cube.version += 1


def sync(r: Routine) -> None:
    divergence.judge_cube_sync(r)
    with r.b.when(r.launch.clear_bytes > 0):
        _gather(r)
    r.cube.floor = r.cube.now
    r.tick()


def sync_plane(r: Routine) -> None:
    scratch = r.area("scratch")
    r.fill(scratch, r.launch.width * 4)
    with r.sharing(r.mask) as (_, clock):
        r.join(scratch, clock)
    r.publish(scratch, r.mask)
    r.private(r.mask, scratch)
    r.tick()


def fence(r: Routine) -> None:
    now = r.cube.now.convert(U32).splat(PLANE_DIM)
    r.b.store(r.area("fences"), r.plane * TIMES.nbytes, now, mask=lanes(r.mask))
    with r.sharing(r.mask) as (part, clock):
        own = r.private(part, clock)
        for source in (own, r.area("base")):
            r.join(own + r.launch.fenced * 4, source, r.launch.fenced)
    r.tick()


def _locations(r: Routine) -> tuple[Value, Value, Value]:
    """A location's clock in this cube, where its last release is numbered, and if it is global."""
    index, number, size = r.take(3)
    b, region, table, nbytes = r.b, r.region(number), r.area("location_keys"), r.launch.width * 4
    word = region.data + index * size >> 2
    key, keys = word * 2 + region.is_shared + 1, b.load(I64.vector(CUBE_LOCATIONS), table, 0)
    usable = bits(keys.equals(key.splat(CUBE_LOCATIONS)) | keys.equals(0))  # they fill in order
    slot = (usable > 0).select(lowest(usable), divmod(key, SHARED_LOCATIONS)[1])
    clock = r.area("locations") + slot * nbytes
    with b.when(b.load(I64, table, slot * 8).equals(0)):
        b.store(table, slot * 8, key)
        r.fill(clock, nbytes)
    latest = r.launch.locations + divmod(word, GRID_LOCATIONS)[1] * 4
    return clock, latest, region.is_shared.equals(0)


def acquire(r: Routine) -> None:
    location, latest, is_global = _locations(r)
    own = r.private(r.mask, r.clock_in(r.slot_of(r.unit())))
    r.join(own, location)
    with r.b.when(is_global):
        r.raise_to(own, r.launch.imports, r.get(latest, 0))


def release(r: Routine) -> None:
    (location, latest, is_global), launch = _locations(r), r.launch
    own = r.clock_in(r.slot_of(r.unit()))
    r.join(location, own)
    r.publish(location, r.mask)
    with r.b.when(is_global):
        launch.releases = (launch.releases + 1).minimum(2**32 - 1)
        r.raise_to(latest, 0, launch.releases)
        exported = launch.exports + (r.cube.number & MOST_EXPORTS - 1) * launch.width * 4
        for source in (own, r.area("base")):
            r.join(exported, source, launch.imports)
        r.publish(exported, r.mask)
        with r.b.when(r.get(exported, launch.imports).equals(0)):
            r.raise_to(exported, launch.imports, launch.releases)
    r.tick()


def ledger(r: Routine, number: Value) -> tuple[Record, Value, Value]:
    """Its record, its clock, and its stamps."""
    address = r.area("ledgers") + number * r.launch.ledger_bytes
    return Record(LEDGER, address), address + 64, address + 64 + r.launch.width * 4


def _audit(r: Routine, hazard: Hazard, stamps: Value, clock: Value, later: Value) -> None:
    with r.b.loop(r.launch.loose, r.launch.imports) as agent:
        stamp = r.b.load(I64, stamps, agent * 8)
        with r.b.when(r.time_of(stamp) > r.get(clock, agent), is_rare=True):
            r.find(hazard, stamp, later)


def end(r: Routine) -> None:
    _gather(r)
    _audit(r, Hazard.IN_FLIGHT_AT_END, ledger(r, r.number(0))[2], r.area("base"), r.number(0))
    count = divmod(r.launch.at_clocks - r.launch.at_ledgers, r.launch.ledger_bytes)[0]
    with r.b.loop(1, count) as number:
        record, clock, stamps = ledger(r, number)
        with r.b.when(record.arrived > 0):  # the other units returned before the `free`
            _audit(r, Hazard.IN_FLIGHT_AT_FREE, stamps, clock, record.last)


def free(r: Routine) -> None:
    """One unit's wait is enough, so the verdict comes when the last has passed."""
    tag, number = r.take(2)
    record, clock, stamps = ledger(r, number)
    r.join(clock, r.area("base"))
    with r.sharing(r.mask) as (_, own):
        r.join(clock, own)
    record.arrived += r.mask.convert(U32).apply("count_ones").convert(I64)
    record.last = r.stamp(r.unit(), tag)
    with r.b.when(record.arrived >= r.launch.units):
        record.arrived = 0
        _audit(r, Hazard.IN_FLIGHT_AT_FREE, stamps, clock, record.last)


def undefined(r: Routine) -> None:
    code, tag = r.take(2)
    r.find(Hazard.UNDEFINED, code, r.stamp(r.unit(), tag))
