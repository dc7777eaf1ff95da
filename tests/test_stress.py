"""Long, mixed, concurrent, starved and interrupted runs."""

import gc
import inspect
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import accel_emu as ae

from helpers import collected, mostly_slow, resident_pages
from mixed_programs import CHIPS, M, Program


@pytest.mark.parametrize("seed", mostly_slow(range(60), 10))
def test_mixed_programs(backend, seed):
    Program(ae.Context(CHIPS, backend=backend), seed).run(60)


def test_contexts_in_several_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            contexts = [ae.Context(CHIPS, backend="cpu") for _ in range(8)]
            list(pool.map(lambda ctx, seed: Program(ctx, seed % 2).run(25), contexts, range(8)))
    finally:
        sys.setswitchinterval(interval)


def rotate(ctx, x, row):
    """Five operations."""
    tile = x.view_mut().tile(row % 10, index="R")
    loaded = tile.to_dm(ctx.tdma, cluster="1", slice="1 # 64", element="E")
    copied = collected(ctx.main, loaded, "E / 8", "E % 8").commit_trim().commit()
    ctx.tdma.dm_chip_shuffle(copied, [1, 2, 0]).to_hbm_view(ctx.tdma, tile)
    return x.to_hbm(ctx.tdma)


@pytest.mark.parametrize(
    "function", [rotate, ae.device(replay=True)(rotate)], ids=["eager", "replay"]
)
def test_memory_stays_flat_over_100_000_operations(function):
    ctx = ae.Context(CHIPS, backend="cpu")
    (x, model), pages = Program(ctx, 0).held[0], []
    for row in range(21_000):
        x = function(ctx, x, row)
        if row % 3000 == 2999:
            pages.append(resident_pages())
    assert x.peek().tolist() == model.tolist()
    assert (pages[-1] - pages[0]) * 4096 < 1 << 20


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("seed", mostly_slow(range(8), 8))
def test_a_context_works_after_an_interrupt_at_any_call(seed):
    def interrupt(frame, event, argument):
        nonlocal left
        code = frame.f_code  # Python ignores an error as it closes a generator or frees an object
        is_heard = code.co_name != "__del__" and not code.co_flags & inspect.CO_GENERATOR
        if event == "call" and is_heard and not (left := left - 1):
            raise KeyboardInterrupt

    ctx, rng, stopped = ae.Context(CHIPS, backend="cpu"), random.Random(seed), 0
    program = Program(ctx, seed)
    program.run(40)
    for _ in range(60):
        left, x = round(2 ** rng.uniform(0, 11)), program.plain(program.held[0][0])
        sys.setprofile(interrupt)
        try:
            if rng.random() < 0.5:
                ae.device(replay=True)(rotate)(ctx, x, 1)
            program.run(3)
        except KeyboardInterrupt:
            stopped += 1
        finally:
            sys.setprofile(None)
        program.run(2)
    del program, x
    gc.collect()
    assert stopped > 30 and ctx.hbm.used == 0


STARVED = """
import resource, signal, numpy as np, accel_emu as ae
ctx, a = ae.Context(2, backend="cpu"), np.ones((1024, 1024), "i1")
def works():
    assert (ae.workloads.matmul(ctx, a, a) == 1024).all()
works()
x = ae.HostTensor(np.ones(1 << 26, "i1"), ae.axes(E=1 << 26)("E")).to_hbm(ctx.pdma, element="E")
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + (400 << 20), -1))
held = []
try:
    while True:
        held.append(x.to_hbm(ctx.tdma))
except ae.OutOfMemoryError as error:
    print(len(held), error)
del held
works()
signal.signal(signal.SIGALRM, signal.default_int_handler)
for delay in (0.003, 0.02, 0.05):
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        while True:
            x.to_hbm(ctx.tdma, element="E % 8192, E / 8192")
            works()
    except KeyboardInterrupt:
        works()
assert x.array.all()
"""


def test_a_context_works_after_memory_runs_out_and_after_ctrl_c():
    result = subprocess.run([sys.executable, "-c", STARVED], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    count, site = result.stdout.split()[:2]
    assert 3 <= int(count) <= 7 and site == "<string>:13:"


def fuzzed(rng):
    """A valid text after some changes to its tokens, perhaps repeated or nested."""
    numbers = [*"0123468", "24", "4096", str(2**31), str(2**62), "9" * 30, "-1", "1.5", "٣"]
    others = [*"PREK,,,//%%=##[]() \n\0{}!", "#{0}", "#{!}", "é", "\ud800"]
    tokens = rng.choice(["[ R # 12 / 4 , E ] % 24 , 2", "P , [ R , E = 7 ] # 128 / 8 # 20"]).split()
    for _ in range(rng.randrange(4)):
        at = rng.randrange(len(tokens))
        tokens[at : at + rng.randrange(2)] = [rng.choice(rng.choice([numbers, others]))]
    text, times = " ".join(tokens), rng.choice([1, 1, 1, 2, 7, 31, 33, 3000])
    wrapper = rng.choice(
        [("[", "]"), ("[2, ", "] # 4611686018427387904"), ("K, ", ""), ("", " / 1")]
    )
    return wrapper[0] * (times - 1) + text + wrapper[1] * (times - 1)


@pytest.mark.parametrize("seed", mostly_slow(range(10), 10))
def test_any_text_is_parsed_or_refused_quickly(seed):
    rng, parsed = random.Random(seed), 0
    for text in (fuzzed(rng) for _ in range(3000)):
        started = time.process_time()
        try:
            mapping = M(text)
            assert M(str(mapping)).equivalent(mapping.simplified())
            assert isinstance(mapping.map(mapping.size - 1), dict | ae.Padding)
            parsed += 1
        except ae.MappingError:
            pass
        assert time.process_time() - started < 5, text  # only a runaway is a fault here
    assert 100 < parsed < 2900
