"""A list scheduler. A free engine starts the ready task with the most work waiting behind it."""

from collections.abc import Sequence
from heapq import heappop, heappush
from typing import NamedTuple


class Times(NamedTuple):
    starts: list[int]
    causes: list[int]  # the task for whose end each one waited, or -1


def schedule(
    cycles: Sequence[int], units: Sequence[tuple[int, ...]], waits: Sequence[Sequence[int]]
) -> Times:
    """Tasks wait only for earlier ones. Each queues at its first unit, and holds them all."""
    count, width = len(cycles), 1 + max(map(max, filter(None, set(units))), default=0)
    tails = [0] * count
    later: list[list[int]] = [[] for _ in range(count)]
    for task in reversed(range(count)):
        tail = tails[task] + cycles[task]
        for earlier in waits[task]:
            later[earlier].append(task)
            if tail > tails[earlier]:
                tails[earlier] = tail
    pending, starts, causes = [*map(len, waits)], [0] * count, [-1] * count
    free, holders, queues = [0] * width, [-1] * width, [list[int]() for _ in range(width)]
    # A heap's item is one integer, `key * count + task`, which compares faster than a pair.
    running, now = list[int](), 0
    ready, woken = [task for task in range(count) if not pending[task]], list[int]()
    while True:
        for task in ready:
            if own := units[task]:
                heappush(queues[own[0]], task - tails[task] * count)
                woken.append(own[0])
            else:
                starts[task] = now
                heappush(running, now * count + task)
        # Everything that ends now must have its say before an engine chooses.
        if not running or running[0] // count > now:
            for unit in woken:
                if free[unit] <= now and queues[unit]:
                    task = heappop(queues[unit]) % count
                    cause = causes[task]
                    ready_at = starts[cause] + cycles[cause] if cause >= 0 else 0
                    for each in units[task]:
                        if free[each] > ready_at:
                            ready_at, cause = free[each], holders[each]
                    start = max(now, ready_at)
                    starts[task], causes[task], end = start, cause, start + cycles[task]
                    for each in units[task]:
                        free[each], holders[each] = end, task
                    heappush(running, end * count + task)
            woken = []
        if not running:
            return Times(starts, causes)
        now, done = divmod(heappop(running), count)
        ready = []
        woken += units[done]
        for task in later[done]:
            pending[task] -= 1
            if not pending[task]:
                causes[task] = done
                ready.append(task)
