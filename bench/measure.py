"""Timing, and the table of ratios."""

import os
import time
from dataclasses import dataclass, field
from statistics import geometric_mean

import accel_emu as ae

BACKEND = ae.Context().backend
ON_GPU = BACKEND.name == "cuda"
ROUNDS = 9
SLOW = 0.15  # seconds; a slower contender gets two rounds
# By the start of a group's name: the least share of a device copy, and the least ratios to eager
# peers (in geometric mean) and to torch.compile.
GPU_TARGETS = {
    "Layout-changing": (0.9, 2, 1),
    "Shuffles": (0.95, None, None),
    "Swizzled": (0.8, 2, None),
    "im2col": (0.8, 2, None),
}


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


def gpu_verdicts(group, rows):
    def over(row, is_compiled):
        times = (
            t for name, t in row.peers.items() if name.endswith(("compile", "JAX")) == is_compiled
        )
        return min(times) / row.ours

    for start, targets in GPU_TARGETS.items():
        if group.startswith(start):
            figures = {
                "of a copy, at worst": min(row.copy / row.ours for row in rows),
                "the eager peers, in geometric mean": geometric_mean(over(x, False) for x in rows),
                "the compiled peer, at worst": min(over(row, True) for row in rows),
            }
            for (name, figure), target in zip(figures.items(), targets):
                if target:
                    yield f"  {figure:.2f}x {name}; target {target}x {verdict(figure >= target)}"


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
                mean = geometric_mean(row.ratio for row in rows)
                yield f"  geometric mean {mean:.2f}x, target {target}x {verdict(mean >= target)}"
            yield from gpu_verdicts(group, rows) if ON_GPU else ()
        yield ""
        yield from self.notes
