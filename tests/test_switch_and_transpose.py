"""The engines that only move cells, against NumPy's transposes of the stream's positions."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import accel_emu as ae

from helpers import ONE_SLICE, assert_same_bits, collected, filled, host, refused, upload
from oracle import random_bits

Config = ae.SwitchConfig
# Of [cluster, slice2, slice1, slice0, time2, time1, time0, packet]. X and Y are copies.
ROUTES = {
    Config.Broadcast01: "cabdefgp->caXYefbgdp",
    Config.Broadcast1: "cabdefgp->caXdefgbp",
    Config.Transpose: "cabdefgp->cadbefgp",
    Config.InterTranspose: "cabdefgp->cafdegbp",
    Config.TransposedBroadcast1: "cabdefgp->caYbefgdp",
}


def fetched(ctx, m, slices, time, cluster="1 # 2"):
    x = ae.DmTensor.new(ctx, ae.i32, cluster=cluster, slice=slices, element=m(f"{time}, P"))
    return x, lambda: ctx.main.begin(x).fetch(time=time, packet="P")


@settings(max_examples=60)
@given(data=st.data())
def test_each_slice_gets_the_packets_of_its_senders(backend, data):
    ctx, kind = ae.Context(backend=backend), data.draw(st.sampled_from(list(ROUTES)))
    one, zero, inner, outer = (
        data.draw(st.sampled_from(x)) for x in ([1, 2, 8], [1, 4], [1, 3], [1, 2])
    )
    m = ae.axes(C=2, S=64, T=outer * one * inner, P=8)
    slices = data.draw(st.sampled_from(["S", "S % 4, S / 4", "S / 2, 2"]))
    x, stream = fetched(ctx, m, slices, "T", "C")
    values = random_bits((2, 64 // one // zero, one, zero, outer, one, inner, 8), ae.i32)
    whole = upload(ctx, values.reshape(2, 64, -1, 8), m("C, S, T, P"))
    whole.to_dm_view(ctx.tdma, x.view_mut().reshape(slice="S"))
    sizes = (
        (one, zero, inner) if kind in (Config.Broadcast01, Config.InterTranspose) else (one, zero)
    )
    result = stream().switch(kind(*sizes)).collect().commit_trim().commit()
    before, after = ROUTES[kind].split("->")
    copies = np.ones((one if "X" in after else 1, zero if "Y" in after else 1), "i4")
    assert_same_bits(
        host(result.array).ravel(), np.einsum(f"{before},XY->{after}", values, copies).ravel()
    )
    if "S / 2" not in slices:
        assert_same_bits(result.peek().filled(0).ravel(), x.peek().filled(0).ravel())


M = ae.axes(A=16, B=4, C=3, D=2, T=5, P=8, X=2, Y=4)


@pytest.mark.parametrize(
    ("before", "after", "time", "ring_size"),
    [
        ("A, B", "A, B", "T", 1),
        ("A, B", "B, A % 4, A / 4", "T", 64),
        ("A, B", "A, B % 2, B / 2", "T", 4),
        ("A, B", "A / 2, X, B / 2, 2", "T, A % 2, B % 2", 8),
        ("A, C # 4", "A, Y", "T, C", 4),
        ("A, 1 # 4", "A, Y", "T", 4),
        ("B # 8, C # 8", "C # 8, B # 8", "T", 32),
    ],
)
def test_custom_routes(ctx, before, after, time, ring_size):
    axes = f"D, {before.replace(', 1 # 4', '').replace(' # 4', '').replace(' # 8', '')}, T, P"
    values, hbm = filled(ctx, M(axes))
    x = hbm.to_dm(ctx.tdma, cluster="D", slice=before, element="T, P")
    stream = ctx.main.begin(x).fetch(time="T", packet="P")
    with refused(ae.HardwareRuleError, f"takes ring_size={ring_size}, not {2 * ring_size}"):
        stream.switch(Config.CustomBroadcast(2 * ring_size), slice=after, time=time)
    stream = stream.switch(Config.CustomBroadcast(ring_size=ring_size), slice=after, time=time)
    result = stream.collect().commit_trim().commit()
    order = [*axes.split(", "), *(name for name in result.axes if name in "XY")]
    peeked = result.peek(*order).filled(0).reshape(*values.shape, -1)
    assert_same_bits(peeked, np.broadcast_to(values[..., None], peeked.shape))


@pytest.mark.parametrize(
    ("config", "slices", "time", "error", "message"),
    [
        (Config.Broadcast1(4, 1), "A, Y", "B, T", ae.MappingError, 'switch gives time="T, B"'),
        (Config.Broadcast1(4, 1), "Y, A", "T, B", ae.MappingError, "already has A"),
        (Config.Transpose(2, 4), "A, B", None, ae.MappingError, 'slice="A / 2, B, A % 2", not'),
        (Config.Broadcast1(4, 1), "A, X", None, ae.MappingError, "keeps the number of slices"),
        (Config.Broadcast1(3, 1), None, None, ae.HardwareRuleError, "into parts of 3"),
        (Config.Broadcast1(0, 1), None, None, ae.HardwareRuleError, "at least 1"),
        (Config.InterTranspose(2, 1, 1), None, None, ae.HardwareRuleError, "cuts time"),
        (Config.FORWARDING, "B, A", None, ae.MappingError, 'gives slice="A, B"'),
        (Config.CustomBroadcast(4), "A, Y", "B, T", ae.MappingError, "takes a time of `T` and"),
        (Config.CustomBroadcast(4), "A, Y", "T, B % 2, B / 2", ae.MappingError, "in their order"),
        (Config.CustomBroadcast(4), "A, Y", "T, B = 3", ae.MappingError, "no place"),
        (Config.CustomBroadcast(4), "A, X # 4", "T, B", ae.MappingError, "cannot pad `X # 4`"),
        ("Broadcast1", None, None, ae.ArgumentError, "takes an ae.SwitchConfig"),
    ],
)
def test_refused_switches(ctx, config, slices, time, error, message):
    with refused(error, message):
        fetched(ctx, M, "A, B", "T")[1]().switch(config, slice=slices, time=time)


@settings(max_examples=40)
@given(data=st.data())
def test_transposes(backend, data):
    ctx = ae.Context(backend=backend)
    dtype, width, most = data.draw(
        st.sampled_from([(ae.i4, 16, 16), (ae.i8, 8, 8), (ae.bf16, 8, 4), (ae.f32, 8, 2)])
    )
    flits = data.draw(st.sampled_from([1, 2, 32 // width]))
    rows, columns = data.draw(st.integers(2, most)), data.draw(st.integers(1, width))
    m = ae.axes(T=3, R=rows, F=flits, C=columns)
    values, hbm = filled(ctx, m("T, R, F, C"), dtype, element=f"T, R, F, C # {width}")
    x = hbm.to_dm(ctx.tdma, **ONE_SLICE, element=f"T, R, F, C # {width}")
    stream = collected(ctx.main, x, "T, R, F", f"C # {width}").transpose(packet=f"R # {4 * most}")
    stored = (
        stream.commit_trim().commit().reshape(element=ae.axes(E=3 * flits * columns * most)("E"))
    )
    result = stored.peek().reshape(3, flits, columns, most)
    assert_same_bits(result.data[..., :rows], values.transpose(0, 2, 3, 1))
    assert result.count() == values.size


@pytest.mark.parametrize(
    ("packet", "stated", "error", "message"),
    [
        ("P", {"packet": "A % 8 # 16"}, ae.HardwareRuleError, "at most 4 rows of bf16"),
        ("P", {"packet": "B"}, ae.HardwareRuleError, "packets of 32 bytes"),
        ("P", {"packet": "A / 4 # 16"}, ae.MappingError, "at most 32 columns"),
        ("P", {"packet": "B # 16", "time": "P, A"}, ae.MappingError, 'gives time="A, P"'),
        ("P", {}, ae.MappingError, "needs its `packet=`"),
        ("X, P", {"packet": "B # 16"}, ae.HardwareRuleError, "reads the first 8 cells"),
    ],
)
def test_refused_transposes(ctx, packet, stated, error, message):
    x = ae.DmTensor.new(ctx, ae.bf16, **ONE_SLICE, element=M("A, B, P"))
    with refused(error, message):
        collected(ctx.main, x, "A, B", packet).transpose(**stated)
