"""What a recorded call does to an on-chip memory, in as few uses as have the same effect."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from accel_emu.machine.capacity import Lease, SliceMemory


class Use(NamedTuple):
    passing: list[Any]  # the tenants of tensors that do not outlive the use
    lasting: list[int]  # the numbers of those that do


def summarise(uses: Sequence[Sequence[Lease]], lasting: dict[Lease, int], given: int) -> list[Use]:
    """Each stretch between two last uses of lasting tensors becomes its fullest moment.

    The first `given` of those tensors were there before the call.
    """
    first, last = dict[Lease, int](), dict[Lease, int]()
    for time, leases in enumerate(uses):
        for lease in leases:
            first.setdefault(lease, 0 if lasting.get(lease, given) < given else time)
            last[lease] = time
    changes = [0] * (len(uses) + 1)
    for lease in first:
        changes[first[lease]] += lease.tenant[0]
        changes[last[lease] + 1] -= lease.tenant[0]
    summary, held, fullest = [], 0, (-1, 0)
    for time, leases in enumerate(uses):
        held += changes[time]
        fullest = max(fullest, (held, time))
        ending = [lasting[lease] for lease in leases if lease in lasting and last[lease] == time]
        if ending or time == len(uses) - 1:
            present = [lease for lease in first if first[lease] <= fullest[1] <= last[lease]]
            old = [lease for lease in present if lasting.get(lease, given) < given]
            passing = [lease.tenant for lease in present if lease not in old]
            summary.append(Use(passing, [lasting[lease] for lease in old]))
            summary += [Use([], ending)] * bool(ending)
            fullest = (-1, 0)
    return summary


def repeat(memory: SliceMemory, summary: Sequence[Use], leases: Sequence[Any], dry: bool) -> None:
    for passing, lasting in summary:
        needed = [Lease(memory, tenant) for tenant in passing] + [leases[n] for n in lasting]
        memory.use(needed, dry)
