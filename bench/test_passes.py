"""Tensor Unit passes. The large ones are the kernels of examples/tensor_unit, from DM to DM."""

import math
import runpy
import tracemalloc
from functools import cache
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import accel_emu as ae
from accel_emu.backend.cpu import pool

from measure import BACKEND, ON_GPU, best, verdict

pytestmark = pytest.mark.skipif(ON_GPU, reason="the peers run on the CPU")
# The first is the target's. The others show how shapes that nothing was tuned for behave.
SHAPES = [(16384, 1024, ae.f32), (29184, 576, ae.f32), (32768, 1000, ae.bf16), (65536, 256, ae.f32)]


@cache
def example(name):
    return runpy.run_path(
        str(Path(__file__).parents[1] / "examples" / "tensor_unit" / f"{name}.py")
    )


def in_numpy(name, x, w):
    wide = x.astype("f4", copy=False)
    if name == "rms_norm":
        y = wide * (1 / np.sqrt(np.einsum("rh,rh->r", wide, wide) / len(w) + 1e-6))[:, None]
        y *= w
    elif name == "softmax":
        y = wide - wide.max(axis=1, keepdims=True)
        np.exp(y, out=y)
        y /= y.sum(axis=1, keepdims=True)
    else:
        y = wide * np.float32(math.sqrt(0.5))
        scipy.special.erf(y, out=y)
        y += 1
        y *= wide
        y *= 0.5
    return y.astype(x.dtype, copy=False)


IN_JAX = {
    "rms_norm": lambda x, w: x * w * jax.lax.rsqrt(jnp.mean(x * x, axis=1, keepdims=True) + 1e-6),
    "softmax": lambda x, w: jax.nn.softmax(x),
    "gelu": lambda x, w: jax.nn.gelu(x, approximate=False),
}


def ours(name, ctx, x, w):
    m, each = ae.axes(R=len(x), H=len(w)), len(x) // 512
    grid = {"cluster": f"R / {len(x) // 2}", "slice": f"R / {each} % 256"}
    rows, weight = (
        ae.HostTensor(values, m(axes))
        .to_hbm(ctx.pdma, element=axes)
        .to_dm(ctx.tdma, **grid, element=element)
        for values, axes, element in [(x, "R, H", f"R % {each}, H"), (w, "H", "H")]
    )
    arguments = {"rms_norm": (weight, f"R % {each}"), "softmax": (f"R % {each}",), "gelu": ()}[name]
    kernel = example(name)[name]
    return lambda: kernel(ctx, rows, *arguments)


def operands(rows, width, dtype):
    rng = np.random.default_rng(0)
    return rng.standard_normal((rows, width), "f4").astype(dtype), rng.standard_normal(width, "f4")


@pytest.mark.parametrize("name", IN_JAX)
@pytest.mark.parametrize(("rows", "width", "dtype"), SHAPES, ids=str)
def test_rows(report, compare, name, rows, width, dtype):
    x, w = operands(rows, width, dtype)
    checked, unchecked = (ours(name, ae.Context(check=check), x, w) for check in (True, False))
    np.testing.assert_allclose(
        *(y.astype("f4") for y in (checked().peek().data, in_numpy(name, x, w))), 2**-7, 1e-5
    )
    inputs = jnp.asarray(x), jnp.asarray(w)
    jitted = jax.jit(lambda x, w: IN_JAX[name](x.astype("f4"), w).astype(x.dtype))
    case, is_target = f"{name}, {rows} x {width} {dtype.name}", (rows, width, dtype) == SHAPES[0]
    compare(
        "Passes on 64 MiB, beside NumPy",
        case,
        checked,
        {"NumPy": lambda: in_numpy(name, x, w)},
        target=2 * is_target,
    )
    peer = {"jitted JAX": lambda: jitted(*inputs).block_until_ready()}
    compare("Passes on 64 MiB, beside JAX", case, checked, peer, target=0.67 * is_target)
    if is_target:
        note_checks(report, name, checked, unchecked)


def note_checks(report, name, checked, unchecked, repeats=1):
    times = best({"on": checked, "off": unchecked}, repeats)
    ratio = times["on"] / times["off"]
    report.notes.append(
        f"{name} with checks on takes {ratio:.2f}x; target 1.2x {verdict(ratio <= 1.2)}"
    )


def small_passes(ctx):
    m = ae.axes(S=64, E=16)
    x = ae.HostTensor.rand(0, ae.f32, m("S, E")).to_hbm(ctx.pdma, element="S, E")
    x = x.to_dm(ctx.tdma, cluster="1", slice="S", element="E").view()
    vrf = ctx.sub.begin(x).fetch(time="E / 8", packet="E % 8").collect().to_vrf()

    def start():
        stream = ctx.main.begin(x).fetch(time="E / 8", packet="E % 8")
        stream = stream.collect(time="E / 8", packet="E % 8")
        return stream.vector_init().vector_intra_slice_tag(ae.TagMode.ZERO)

    def relu():
        stream = start().vector_clip(ae.ClipBinaryOpF32.MAX, 0.0).vector_final()
        return stream.commit_trim(packet="E % 8").commit(element="E")

    def scaled_exp():
        stream = start().vector_narrow_split(time="E / 4", packet="E % 4")
        stream = stream.vector_fp_binary(ae.FpBinaryOp.MulF(ae.FpMulAlu.MUL0), vrf)
        stream = stream.vector_fp_unary(ae.FpUnaryOp.EXP).vector_widen_concat(
            time="E / 8", packet="E % 8"
        )
        stream = stream.vector_final().cast(ae.bf16, packet="E % 8 # 16")
        return stream.commit_trim(packet="E % 8").commit(element="E")

    def row_sum():
        stream = start().vector_narrow_split(time="E / 4", packet="E % 4")
        stream = stream.vector_intra_slice_reduce(
            ae.IntraSliceReduceOpF32.ADD, axis="E", time="1", packet="1 # 4"
        )
        stream = stream.vector_widen_pad(packet="1 # 8").vector_final()
        return stream.commit_trim(packet="1 # 2").commit(element="1 # 2")

    return {"relu": relu, "scaled exp": scaled_exp, "row sum": row_sum}


SMALL = {
    "relu": lambda x: jnp.maximum(x, 0),
    "scaled exp": lambda x: jnp.exp(x * x).astype(jnp.bfloat16),
    "row sum": lambda x: x.sum(axis=1),
}


@pytest.mark.parametrize("name", SMALL)
def test_small_pass(report, compare, name):
    checked, unchecked = (small_passes(ae.Context(check=check))[name] for check in (True, False))
    x, jitted = jnp.ones((64, 16)), jax.jit(SMALL[name])
    peer = {"jitted JAX": lambda: jitted(x).block_until_ready()}
    compare("A repeated pass on 4 KiB", name, checked, peer, target=0.2, repeats=1000)
    note_checks(report, f"The small {name}", checked, unchecked, 1000)


@pytest.mark.parametrize("exact", [False, True])
def test_gemm(compare, exact):
    a, b = np.random.default_rng(0).standard_normal((2, 512, 64)).astype(ae.bf16)
    ctx, multiply, (x, y) = (
        ae.Context(exact=exact),
        example("gemm")["multiply"],
        (z.astype("f4") for z in (a, b)),
    )
    compare(
        "512 x 512 x 64 bf16, from host to host",
        f"exact={exact}",
        lambda: multiply(ctx, a, b),
        {"NumPy f32": lambda: x @ y.T},
        target=None if exact else 0.1,
        repeats=10,
    )


@pytest.mark.parametrize("name", IN_JAX)
def test_memory(report, name):
    """NumPy reports its buffers to tracemalloc, and an empty pool makes each one new."""
    x, w = operands(*SHAPES[0])
    kernel = ours(name, ae.Context(backend=BACKEND), x, w)
    kernel()
    pool._idle.clear()
    tracemalloc.start()
    kernel()
    ratio = tracemalloc.get_traced_memory()[1] / x.nbytes
    tracemalloc.stop()
    report.notes.append(
        f"{name} allocates {ratio:.2f}x its result; target 2x {verdict(ratio <= 2)}"
    )
