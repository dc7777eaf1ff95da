"""Spreads work over the cores that this process may use."""

import itertools
import os
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

_MOST_POLLING = 2e-4  # seconds; about ten times what it costs to sleep and be woken
_rivals = [1]  # the processes that use these cores, this one included


def _cores() -> set[int] | None:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None


def available() -> int:
    count = len(cores) if (cores := _cores()) else os.cpu_count() or 1
    return max(1, count // _rivals[0])


def share_cores(gather: Callable[[set[int] | None], list[Any]]) -> None:
    """`gather` gives the value of every process on this host. They divide the cores they share."""
    mine = _cores()
    _rivals[0] = sum(not mine or bool(mine & theirs) for theirs in gather(mine))


class _Job:
    """Whoever takes `unclaimed` first decides whether it runs. `running` is free once it has."""

    def __init__(self, work: Callable[[], object], cores: set[int] | None) -> None:
        self.work, self.cores = work, cores
        self.error: BaseException | None = None
        self.unclaimed, self.running = threading.Lock(), threading.Lock()
        self.running.acquire()

    def run(self) -> None:
        if self.unclaimed.acquire(False):
            try:
                if self.cores and self.cores != _cores():
                    os.sched_setaffinity(0, self.cores)
                self.work()
            except BaseException as error:
                self.error = error
            self.running.release()


class _Helpers:
    """An executor's futures would cost more than a short kernel takes."""

    def __init__(self) -> None:
        self.jobs: SimpleQueue[_Job] = SimpleQueue()
        self.count = 0

    def start(self, jobs: list[_Job]) -> None:
        while self.count < len(jobs):
            self.count += 1
            threading.Thread(target=self._serve, name="accel-emu", daemon=True).start()
        for job in jobs:
            self.jobs.put(job)

    def _serve(self) -> None:
        while True:
            self.jobs.get().run()


_helpers = _Helpers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helpers.__init__)  # type: ignore[misc]  # threads do not survive


def share(
    work: Callable[[], object],
    threads: int,
    is_done: Callable[[], bool] | None,
    stop: Callable[[], object],
) -> None:
    """Runs `work` here, and in each further thread that starts in time.

    Once `is_done`, those still in it touch nothing. `stop` makes them end soon.
    """
    cores = _cores()
    jobs = [_Job(work, cores) for _ in range(threads - 1)]
    started: list[_Job] | None = None
    try:
        _helpers.start(jobs)
        work()
        started = [job for job in jobs if not job.unclaimed.acquire(False)]
        deadline = time.perf_counter() + _MOST_POLLING
        while is_done and not is_done() and time.perf_counter() < deadline:
            pass
        if not (is_done and is_done()):
            _wait(started)
    except BaseException:
        # Even after Ctrl-C, no thread may go on writing to buffers that are about to be freed.
        stop()
        _wait(
            [job for job in jobs if not job.unclaimed.acquire(False)]
            if started is None
            else started
        )
        raise
    for job in jobs:
        if job.error:
            raise job.error


def _wait(jobs: list[_Job]) -> None:
    for job in jobs:
        with job.running:
            pass


def run(task: Callable[[int], object], count: int, threads: int) -> None:
    """Calls `task(0)` to `task(count - 1)`. Each thread takes the next one when it is free."""
    numbers, stopped = itertools.count(), threading.Event()

    def drain() -> None:
        while not stopped.is_set() and (number := next(numbers)) < count:
            task(number)

    share(drain, min(count, threads), None, stopped.set)
