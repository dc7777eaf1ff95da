"""All that is asked of MPI: to agree on each step, swap bytes, and end the job on an error."""

import atexit
import os
import sys
import time
import weakref
import zlib
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple, cast

import numpy as np

from accel_emu.backend import select
from accel_emu.errors import ArgumentError, RankMismatchError, Site
from accel_emu.layout.dtypes import Array

_END = "the end of its program"
_links: list["Link"] = []  # one for each of the user's communicators, until it is freed


class Step(NamedTuple):
    """What every rank must do at the same point."""

    what: str
    details: int = 0  # a digest of all else that must be the same


class Agreement(NamedTuple):
    is_alike: bool  # whether all ranks gave one variant
    extras: list[Any]  # each rank's, if any rank has one


@lru_cache(maxsize=4096)
def digest(text: str) -> int:
    """Python's own hash of a string differs between processes."""
    return zlib.crc32(text.encode())


def link_of(comm: Any) -> "Link":
    """Contexts share it, so that ranks which use two contexts in different orders find out."""
    mpi = sys.modules.get("mpi4py.MPI")
    if not mpi or not isinstance(comm, mpi.Intracomm) or not comm:
        raise ArgumentError(f"comm takes a communicator such as MPI.COMM_WORLD, not {comm!r}")
    if not (link := comm.Get_attr(key := _watch_job(mpi))):
        comm.Set_attr(key, link := Link(mpi, comm))
        _links.append(link)
    return cast(Link, link)


@cache
def _watch_job(mpi: Any) -> int:
    """From now on, a rank that fails or leaves ends the job. Gives the key of a link."""
    shown = sys.excepthook
    sys.excepthook = lambda *error: abort(partial(shown, *error)) or shown(*error)
    atexit.register(_end)
    # MPI deletes this as it finalises, which a program may ask for before it exits.
    mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=lambda *_: _end()), None)
    return int(mpi.Comm.Create_keyval(delete_fn=lambda comm, key, link: _forget(link)))


def _forget(link: "Link") -> None:
    _links[:] = [each for each in _links if each is not link]


def _end() -> None:
    """A rank that left without a word would keep the others waiting for ever."""
    while _links:
        try:
            _links.pop(0).agree(Step(_END), None)
        except RankMismatchError as error:
            abort(partial(print, error.message, file=sys.stderr))


def abort(show: Callable[[], object]) -> bool:
    """Shows why, and ends the whole job. If there is no job of several ranks, gives False."""
    mpi = sys.modules.get("mpi4py.MPI")
    if not mpi or mpi.Is_finalized() or not mpi.Is_initialized() or mpi.COMM_WORLD.size == 1:
        return False
    world = mpi.COMM_WORLD
    time.sleep(0.5 * bool(world.rank))  # an error that all ranks have is then shown once
    try:
        sys.stdout.flush()
        print(f"Rank {world.rank} of {world.size} ends the job:", file=sys.stderr)
        show()
        sys.stderr.flush()
        time.sleep(0.1)  # for the launcher to pass that on
    finally:
        world.Abort(1)
        os._exit(1)


class Link:
    def __init__(self, mpi: Any, comm: Any) -> None:
        self._mpi, self._comm = mpi, comm.Dup()
        self.rank, self.size = int(comm.rank), int(comm.size)
        weakref.finalize(self, self._comm.free).atexit = False
        host = self._comm.Split_type(mpi.COMM_TYPE_SHARED)
        select.share_host(host.rank, host.allgather)
        host.Free()

    def _wait(self, *requests: Any) -> None:
        """MPI's own wait would spin on a core that another rank may need, and ignore Ctrl-C."""
        while not self._mpi.Request.Testall(requests):
            os.sched_yield()

    def agree(self, step: Step, site: Site | None, variant: int = 0, extra: Any = ()) -> Agreement:
        key = hash((digest(step.what), step.details)) >> 1
        words = np.array([key, -key, variant >> 1, -(variant >> 1), bool(extra)], np.int64)
        self._wait(self._comm.Iallreduce(self._mpi.IN_PLACE, words, self._mpi.MAX))
        most, least, *variants, has_extras = words.tolist()
        if most != -least:
            raise self._mismatch(self.gather((key, step.what, site)))
        return Agreement(not sum(variants), self.gather(extra) if has_extras else [])

    def _mismatch(self, steps: list[tuple[int, str, Site | None]]) -> RankMismatchError:
        other = next(rank for rank, step in enumerate(steps) if step[0] != steps[0][0])
        lines = [
            f"  rank {rank} is at {what}" + f", from {site}" * bool(site)
            for rank in (0, other)
            for _, what, site in [steps[rank]]
        ]
        lines += ["  with other tensors, patterns or offsets"] * (steps[0][1] == steps[other][1])
        if any(what == _END for _, what, _ in steps):
            _forget(self)
        return RankMismatchError(
            "the ranks issued different exchanges:\n" + "\n".join(lines) + "\n"
            "  every rank must run the same operations, to_host and peek among them",
            steps=[step[1:] for step in steps],
        )

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value. It comes after an agreement."""
        return list(self._comm.allgather(value))

    def swap(self, sent: Array | None, to: int, received: Array | None, source: int) -> None:
        requests = [self._comm.Irecv(received, source)] if received is not None else []
        self._wait(*requests, *([self._comm.Isend(sent, to)] if sent is not None else []))
