"""Counts one request of a plane: its bytes, and its bank conflicts or its sectors."""

from accel_emu.backend.cpu.cubes import planes
from accel_emu.backend.cpu.cubes.lanes import Lanes, bits
from accel_emu.ir.builder import Value
from accel_emu.ir.cube_nodes import BANK_BYTES, BANKS, PLANE_DIM, SECTOR_BYTES
from accel_emu.ir.nodes import I64, U32


def _ones(word: Value) -> Value:
    return word.apply("count_ones").convert(I64)


def _firsts(lanes: Lanes, mask: Value, keys: Value, group: int) -> Value:
    """A bit for each unit whose key no lower unit of its group has."""
    b = lanes.b
    firsts = b.variable(U32, 0)
    with lanes.each(mask, keys) as (lane, key):
        alike = _in_group(bits(mask & keys.equals(key.splat(PLANE_DIM))), lane, group)
        firsts.set(firsts.get() | alike & (~alike + 1))
    return firsts.get()


def _in_group(word: Value, lane: Value, group: int) -> Value:
    return word & word.builder.constant(U32, (1 << group) - 1) << (lane & -group).convert(U32)


def _conflicts(lanes: Lanes, mask: Value, addresses: Value, nbytes: int) -> Value:
    """Wide accesses go a half or a quarter of a plane at a time, and 16 bytes at most."""
    b, width = lanes.b, min(max(nbytes, BANK_BYTES), 16)
    group, words = BANKS * BANK_BYTES // width, addresses >> width.bit_length() - 1
    firsts, banks = _firsts(lanes, mask, words, group), words & group - 1
    turns = b.local(8 * (groups := PLANE_DIM // group))
    b.store(turns, 0, b.constant(I64.vector(groups), 1))
    with lanes.each(mask, banks) as (lane, bank):
        rivals = _in_group(firsts & bits(banks.equals(bank.splat(PLANE_DIM))), lane, group)
        at = (lane >> group.bit_length() - 1).convert(I64) * 8
        b.store(turns, at, b.load(I64, turns, at).maximum(_ones(rivals)))
    extra = sum((b.load(I64, turns, 8 * n) - 1 for n in range(groups)), b.constant(I64, 0))
    return extra * max(1, nbytes // width)


def of_copies(mask: Value, nbytes: Value) -> dict[str, Value]:
    total = planes.reduce("add", nbytes.convert(I64), mask).bases[0]
    return {"requests": total.builder.constant(I64, 1), "nbytes": total}


def of_accesses(
    lanes: Lanes, mask: Value, addresses: Value, nbytes: int, is_shared: bool
) -> dict[str, Value]:
    b, total = lanes.b, _ones(bits(mask)) * nbytes
    steps = b.constant(I64.vector(PLANE_DIM), tuple(range(0, PLANE_DIM * nbytes, nbytes)))
    first = addresses.extract(0)
    is_plain = bits(mask & (addresses - steps).equals(first.splat(PLANE_DIM))).equals(2**32 - 1)
    counts = {"requests": b.constant(I64, 1), "nbytes": total}
    if is_shared:
        conflicts = b.variable(I64, 0)
        with b.when(~is_plain if nbytes <= 16 else is_plain | ~is_plain):
            conflicts.set(_conflicts(lanes, mask, addresses, nbytes))
        return counts | {"bank_conflicts": conflicts.get()}
    shift = SECTOR_BYTES.bit_length() - 1
    sectors = b.variable(I64, (first + total - 1 >> shift) - (first >> shift) + 1)
    with b.when(~is_plain):
        firsts = _firsts(lanes, mask, addresses >> shift, PLANE_DIM)
        sectors.set(_ones(firsts) * max(1, nbytes // SECTOR_BYTES))
    is_wasteful = sectors.get() > total + (SECTOR_BYTES - 1) >> shift
    return counts | {"uncoalesced": is_wasteful.convert(I64), "sectors": sectors.get()}
