"""Timing, and the table of ratios."""

import math
import os
import time
from dataclasses import dataclass, field

import accel_emu as ae

BACKEND = ae.Context().backend
ON_GPU = BACKEND.name == "cuda"
ROUNDS = 9
SLOW = 0.15  # seconds; a slower contender gets two rounds


def seconds(work, repeats=1):
    """The time of one call. On a GPU, CUDA events time the stream that all contenders use."""
    if ON_GPU:
        import cupy

        start, stop = cupy.cuda.Event(), cupy.cuda.Event()
        start.record()
        for _ in range(repeats):
            work()
        stop.record()
        stop.synchronize()
        return cupy.cuda.get_elapsed_time(start, stop) / 1e3 / repeats
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - started) / repeats


def best(contenders, repeats=1):
    """Each one's best time. They take turns, so that a noisy spell hits them all."""
    times = {name: [] for name in contenders}
    for number in range(ROUNDS):
        for name, work in contenders.items():
            if number < 2 or min(times[name]) * repeats < SLOW:
                time.sleep(0.03)  # lets the threads of the one before stop spinning
                times[name].append(min(seconds(work, repeats) for _ in range(2)))
    return {name: min(each) for name, each in times.items()}


def duration(value):
    return f"{value * 1e3:.2f} ms" if value >= 1e-4 else f"{value * 1e6:.1f} us"


@dataclass
class Row:
    group: str
    case: str
    ours: float
    copy: float | None
    peers: dict
    target: float | None  # the least ratio of the best peer's time to ours

    @property
    def ratio(self):
        return min(self.peers.values()) / self.ours


def verdict(met):
    return "met" if met else "MISSED"


@dataclass
class Report:
    rows: list = field(default_factory=list)
    mean_targets: dict = field(default_factory=dict)
    notes: list = field(default_factory=list)

    def lines(self):
        yield f"{BACKEND.reason}; {os.cpu_count()} cores; the best of up to {ROUNDS} warm rounds"
        for group in dict.fromkeys(row.group for row in self.rows):
            rows = [row for row in self.rows if row.group == group]
            yield f"\n{group}"
            for row in rows:
                peer = min(row.peers, key=row.peers.get)
                text = f"  {row.case:<46}{duration(row.ours):>10} {row.ratio:5.2f}x {peer:<14}"
                text += f"{row.copy / row.ours:5.0%} of a copy" if row.copy else ""
                if row.target:
                    text += f"  target {row.target}x {verdict(row.ratio >= row.target)}"
                yield text
            if target := self.mean_targets.get(group):
                mean = math.prod(row.ratio for row in rows) ** (1 / len(rows))
                yield f"  geometric mean {mean:.2f}x, target {target}x {verdict(mean >= target)}"
        yield ""
        yield from self.notes
