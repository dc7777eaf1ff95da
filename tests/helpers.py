"""Shorthand for the tests."""

import inspect
import linecache
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import accel_emu as ae

from oracle import bits, random_bits

ALL_DTYPES = [value for name in dir(ae) if isinstance(value := getattr(ae, name), np.dtype)]
ONE_SLICE = {"cluster": "1 # 2", "slice": "1 # 256"}


def upload(ctx, array, mapping, chip="1", element=None):
    return ae.HostTensor(array, mapping).to_hbm(ctx.pdma, chip=chip, element=element or mapping)


def filled(ctx, mapping, dtype=ae.i32, seed=0, **levels):
    """An array of random bits, and its upload."""
    array = random_bits(mapping.shape, dtype, seed)
    return array, upload(ctx, array, mapping, **levels)


def in_one_slice(ctx, array, mapping, element=None):
    return upload(ctx, array, mapping).to_dm(ctx.tdma, **ONE_SLICE, element=element or mapping)


def download(ctx, tensor, element):
    if isinstance(tensor, ae.DmTensor | ae.DmTensorView):
        tensor = tensor.to_hbm(ctx.tdma, element=in_chip(tensor, element))
    return tensor.to_host(ctx.pdma, element=element).numpy()


def in_chip(tensor, element):
    return (
        element if tensor.chip.size == 1 else f"{tensor.cluster}, {tensor.slice}, {tensor.element}"
    )


def host(array):
    """A NumPy array from `.array`, on any back end."""
    return array if isinstance(array, np.ndarray) else array.get()


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(bits(actual), bits(expected), strict=True)


def resident_pages():
    return int(Path("/proc/self/statm").read_text().split()[1])


def run_on_ranks(ranks, *arguments, **variables):
    """Runs Python under mpiexec, from the repository's root."""
    pytest.importorskip("mpi4py")
    launcher, root = Path(sys.executable).with_name("mpiexec"), Path(__file__).parents[1]
    command = [launcher if launcher.exists() else "mpiexec", "-n", str(ranks), sys.executable]
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 240}
    return subprocess.run([*command, *arguments], cwd=root, env=os.environ | variables, **options)


def mostly_slow(cases, step):
    """`make test` takes every so many of these parameters, and `make test-slow` the others."""
    return [pytest.param(x, marks=[pytest.mark.slow] * bool(n % step)) for n, x in enumerate(cases)]


def line():
    return inspect.currentframe().f_back.f_lineno


@contextmanager
def fails_here(error, match):
    """The block raises an error that names a line of a kernel which ends in `# here`."""
    with pytest.raises(error, match=match) as caught:
        yield caught
    site = caught.value.site
    assert linecache.getline(*site).rstrip().endswith("# here"), caught.value
    assert str(caught.value).startswith(f"{site.file}:{site.line}: ")


@contextmanager
def refused(error, match, ctx=None):
    """The block raises an error that names the line that raised it, and records no event."""
    files = {inspect.currentframe().f_back.f_back.f_code.co_filename, __file__}
    events = ctx and list(ctx.trace)
    with pytest.raises(error, match=match) as caught:
        yield caught
    site = caught.value.site
    assert site.file in files
    assert site.line in [entry.lineno + 1 for entry in caught.traceback]
    assert str(caught.value).startswith(f"{site.file}:{site.line}: ")
    assert events == (ctx and list(ctx.trace))


def collected(engine, tensor, time, packet):
    return engine.begin(tensor.view()).fetch(time=time, packet=packet).collect()


def tagged(stream, mode=ae.TagMode.ZERO):
    return stream.vector_init().vector_intra_slice_tag(mode)


def small_integers(shape, dtype, seed=0):
    """Values whose products and sums are exact in every type."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(np.int8).astype(dtype)


def words_of(peeked):
    """The bits of each cell in nested lists, with None where it is undefined."""
    return np.ma.array(bits(peeked.data), mask=peeked.mask).tolist()


def awkward(shape, dtype, seed=0):
    """i32 or f32 values: a third each of edge cases, small numbers and arbitrary bits."""
    edges = [0, 1, 31, 32, 2**23 - 1, 2**23, 2**30, 2**31 - 1, 0x7F7FFFFF, 0x7F800000, 0x7FC00000]
    edges += [each + 2**31 for each in edges]
    rng = np.random.default_rng(seed)
    small = bits((rng.integers(-24, 25, shape) / (4 if dtype == ae.f32 else 1)).astype(dtype))
    kinds = [rng.choice(edges, shape).astype("u4"), small, random_bits(shape, ae.u32, seed)]
    return np.choose(rng.integers(0, 3, shape), kinds).view(dtype)
