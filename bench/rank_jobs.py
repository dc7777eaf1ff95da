"""The programs that test_ranks.py starts under mpiexec. Rank 0 prints each one's result as JSON."""

import json
import re
import sys
import time
from pathlib import Path

import numpy as np
from mpi4py import MPI

import accel_emu as ae

WORLD = MPI.COMM_WORLD


def slowest_rank(work):
    WORLD.Barrier()
    started = time.perf_counter()
    work()
    return WORLD.allreduce(time.perf_counter() - started, MPI.MAX)


def numbered(ctx, nbytes):
    """Each chip's cells hold its number."""
    m = ae.axes(P=ctx.chips, S=256, E=nbytes // ctx.chips // 1024)
    numbers = np.broadcast_to(np.arange(ctx.chips, dtype="f4")[:, None, None], m("P, S, E").shape)
    return ae.HostTensor(numbers, m("P, S, E")).to_hbm(ctx.pdma, chip="P", element="S, E")


def speeds(nbytes):
    ctx, other = ae.Context(2, backend="cpu", comm=WORLD), 1 - WORLD.rank
    x, small = numbered(ctx, nbytes), numbered(ctx, 2048)
    sent, received = np.ravel(x.array), np.ones(nbytes // 8, "f4")
    loaded = x.to_dm(ctx.tdma, cluster="1", slice="S", element="E")
    works = {
        "Sendrecv": lambda: WORLD.Sendrecv(sent, other, recvbuf=received, source=other),
        "hbm_chip_shuffle": lambda: ctx.tdma.hbm_chip_shuffle(x, [1, 0]),
        "dm_chip_shuffle": lambda: ctx.tdma.dm_chip_shuffle(loaded, [1, 0]),
        "all_to_all": lambda: ae.workloads.all_to_all(ctx, x),
        "all_reduce": lambda: ae.workloads.all_reduce(ctx, x),
        "100 shuffles of 2 KiB": lambda: [
            ctx.tdma.hbm_chip_shuffle(small, [1, 0]) for _ in range(100)
        ],
    }
    assert (works["hbm_chip_shuffle"]().array == other).all()
    rounds = [[*map(slowest_rank, works.values())] for _ in range(15)]
    return dict(zip(works, np.min(rounds, axis=0).tolist()))


def resident(name):
    return 1024 * int(re.search(name + r":\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak(nbytes):
    ctx = ae.Context(2, backend="cpu", comm=WORLD)
    before, x = resident("VmRSS"), numbered(ctx, nbytes)
    x.array[...] += 1
    turned = ctx.tdma.hbm_chip_shuffle(x, [1, 0]).array
    assert turned.min() == turned.max() == 2 - WORLD.rank
    return WORLD.allreduce(resident("VmHWM") - before, MPI.MAX)


if __name__ == "__main__":
    result = globals()[sys.argv[1]](int(sys.argv[2]))
    if not WORLD.rank:
        print(json.dumps(result))
