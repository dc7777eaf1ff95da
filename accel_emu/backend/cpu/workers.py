"""Spreads work over the cores that this process may use."""

import itertools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache


def available() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="accel-emu")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_executor.cache_clear)  # threads do not survive a fork


def run(
    task: Callable[[int], object],
    count: int,
    threads: int,
    interrupt: Callable[[], object] = lambda: None,
) -> None:
    """Calls `task(0)` to `task(count - 1)`. Each thread takes the next one when it is free.

    `interrupt` makes long tasks end, if Ctrl-C comes while this thread waits for them.
    """
    numbers = itertools.count()
    stopped = False

    def drain() -> None:
        while not stopped and (number := next(numbers)) < count:
            task(number)

    def assist(cores: set[int] | None) -> None:
        if cores is not None and cores != os.sched_getaffinity(0):
            os.sched_setaffinity(0, cores)
        drain()

    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    helpers = [_executor().submit(assist, cores) for _ in range(min(count, threads) - 1)]
    try:
        drain()
    finally:
        # Even after Ctrl-C, no thread may go on writing to buffers that are about to be freed.
        stopped = True
        started = [helper for helper in helpers if not helper.cancel()]
        try:
            wait(started)
        except BaseException:
            interrupt()
            wait(started)
            raise
    for helper in started:
        helper.result()
