"""What is done when no strand of a cube can go on: join some, split some, or say who waits.

A plane stays in step for as long as it can. It is split only when some of its units wait for the
others, and the parts are joined again where a plane operation needs them together.
"""

from collections import defaultdict
from typing import Any

import numpy as np

from accel_emu.backend.cpu.cubes.records import BARRIER, HEADER, STRAND, Status
from accel_emu.backend.cpu.cubes.scheduler import Frames
from accel_emu.backend.cubes import Waiter
from accel_emu.ir.cube_nodes import PLANE_DIM, CubeKernel
from accel_emu.layout.dtypes import Array

_KINDS = {Status.WAITING: "barrier", Status.SPINNING: "atomic", Status.SYNCING: "sync_cube"}


def _lanes(mask: int) -> list[int]:
    return [lane for lane in range(PLANE_DIM) if mask >> lane & 1]


class Strands:
    def __init__(self, kernel: CubeKernel, frames: Frames, memory: Array) -> None:
        self._kernel, self._layout, areas = kernel, frames, frames.areas
        self.header: Any = np.ndarray((), HEADER, memory)
        self._all: Any = np.ndarray(areas.most_strands, STRAND, memory, areas.strands)
        self._barriers: Any = np.ndarray(len(kernel.barriers), BARRIER, memory, areas.barriers)
        self._frames = np.ndarray(
            (areas.most_strands, frames.frame_bytes), "u1", memory, areas.frames
        )

    def _living(self) -> list[int]:
        return list(np.flatnonzero(self._all["status"][: self.header["strands"]] != Status.DONE))

    def _slots(self, number: int) -> list[Array]:
        """Uniform values as bytes, masks as one word, and vectors with an entry for each lane."""
        frame, found = self._frames[number], []
        for offset, size, lanes in self._layout.slots[self._all["point"][number] - 1]:
            part = frame[offset : offset + (size * lanes or 4)]
            found.append(part if lanes == 1 else part.view(f"u{size or 4}"))
        return found

    def _split(self, number: int) -> None:
        strands, count = self._all, int(self.header["strands"])
        spare = np.flatnonzero(strands["status"][:count] == Status.DONE)
        new = int(spare[0]) if len(spare) else count
        self.header["strands"] = max(count, new + 1)
        strands[new], self._frames[new] = strands[number], self._frames[number]
        rest = strands["alive"][number] & ~strands["blocked"][number]
        strands["status"][new] = Status.READY
        layout = self._layout.slots[strands["point"][number] - 1]
        for part, alive in ((new, rest), (number, strands["blocked"][number])):
            strands["alive"][part] = alive
            for slot, value in zip(layout, self._slots(part), strict=True):
                if not slot.size:
                    value &= np.uint32(alive)

    def _join(self, first: int, second: int) -> bool:
        """Strands that agree on every uniform value are at the same pass of every loop."""
        strands = self._all
        layout = self._layout.slots[strands["point"][first] - 1]
        pairs = list(zip(layout, self._slots(first), self._slots(second), strict=True))
        if any(slot.lanes == 1 and (mine != theirs).any() for slot, mine, theirs in pairs):
            return False
        alive = np.uint32(strands["alive"][second])
        for slot, mine, theirs in pairs:
            if not slot.size:
                mine[:] = mine & ~alive | theirs & alive
            elif slot.lanes > 1:
                mine[_lanes(int(alive))] = theirs[_lanes(int(alive))]
        for name in ("alive", "blocked"):
            strands[name][first] |= strands[name][second]
        strands["status"][second] = Status.DONE
        return True

    def _converging(self) -> list[int]:
        return [n for n in self._living() if self._all["status"][n] == Status.CONVERGING]

    def rearrange(self) -> bool:
        """Whether joining or splitting let some strand go on."""
        strands, changed = self._all, False
        leaders: dict[tuple[int, int], list[int]] = defaultdict(list)
        for number in self._converging():
            peers = leaders[strands["plane"][number], strands["point"][number]]
            if not any(self._join(leader, number) for leader in peers):
                peers.append(number)
        planes = strands["plane"][self._living()].tolist()
        for number in self._converging():
            if planes.count(strands["plane"][number]) == 1:
                strands["status"][number], changed = Status.READY, True
        for number in [] if changed else self._living():
            if (
                strands["status"][number] in _KINDS
                and strands["blocked"][number] != strands["alive"][number]
            ):
                self._split(number)
                changed = True
        living = self._living()
        strands["is_apart"][living] = (
            np.bincount(strands["plane"][living])[strands["plane"][living]] > 1
        )
        return changed

    def stop_converging(self) -> bool:
        """The rest of their planes will not come, so the earliest operation goes ahead without."""
        waiting = self._converging()
        for number in waiting:
            if self._all["point"][number] == self._all["point"][waiting].min():
                self._all["status"][number] = Status.READY
        return bool(waiting)

    @property
    def spins(self) -> bool:
        return bool((self._all["status"][self._living()] == Status.SPINNING).any())

    def waiters(self) -> list[Waiter]:
        found = []
        for strand in self._all[self._living()]:
            lanes = _lanes(int(strand["blocked"] & ~strand["returned"]))
            units = tuple(int(strand["plane"]) * PLANE_DIM + lane for lane in lanes)
            site = self._kernel.places[self._layout.places[strand["point"] - 1]]
            waiter = Waiter(units, site, _KINDS[strand["status"]])
            if strand["status"] == Status.WAITING:
                barrier = self._barriers[strand["barrier"]]
                waiter = waiter._replace(
                    barrier=str(self._kernel.barriers[strand["barrier"]]),
                    parity=int(strand["parity"]),
                    pending=int(barrier["pending"]),
                    expected=int(barrier["expected"]),
                    delivered=int(barrier["expected"] - barrier["outstanding"]),
                )
            found.append(waiter)
        return found
