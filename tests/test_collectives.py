import numpy as np
import pytest

import accel_emu as ae
from accel_emu.workloads import all_gather, all_reduce, all_to_all, reduce_scatter

from helpers import assert_same_bits, refused, small_integers, upload

SUMS = {"add": np.sum, "max": np.max, "min": np.min}


def check(ctx, x, values, across="chip", op="add"):
    """`values` has the axes P, Q and then the others, where P maps the members."""
    rest = [name for name in x.axes if name not in "PQ"]
    total = SUMS[op](values.astype("f8"), axis=0).astype(values.dtype)
    for result, axes, expected, members in [
        (all_reduce(ctx, x, op, across), "PQ", np.broadcast_to(total, values.shape), "P"),
        (reduce_scatter(ctx, x, op, across), "Q", total, "Q"),
        (all_to_all(ctx, x, across), "PQ", values, "Q"),
        (gathered := all_gather(ctx, x, across), "PQ", values, str(len(values))),
    ]:
        assert getattr(result, across).equivalent(ae.axes(P=len(values), Q=len(values))(members))
        peeked = result.peek(*axes, *rest)
        assert peeked.count() == expected.size
        assert_same_bits(peeked.data, expected)
    copies = gathered.reshape(**{across: ae.axes(Copy=len(values))("Copy")}).peek(
        "Copy", "P", "Q", *rest
    )
    assert_same_bits(copies.filled(0), np.broadcast_to(values, copies.shape))


@pytest.mark.parametrize("chips", range(2, 9))
def test_chips_in_dm(backend, chips):
    ctx, m = ae.Context(chips, backend=backend), ae.axes(P=chips, Q=chips, S=5, E=12)
    values = small_integers((chips, chips, 5, 12), ae.i32, chips)
    x = upload(ctx, values, m("P, Q, S, E"), "P", "Q, S, E")
    check(ctx, x.to_dm(ctx.tdma, cluster="1 # 2", slice="S # 64", element="Q, E"), values)


@pytest.mark.parametrize(("dtype", "op"), [(ae.f32, "add"), (ae.bf16, "max"), (ae.i8, "min")])
def test_clusters(ctx, dtype, op):
    m, values = ae.axes(P=2, Q=2, C=4, E=24), small_integers((2, 2, 4, 24), dtype)
    x = upload(ctx, values, m("P, Q, C, E"), "C", "P, Q, E")
    check(
        ctx, x.to_dm(ctx.tdma, cluster="P", slice="1 # 64", element="Q, E"), values, "cluster", op
    )


@pytest.mark.parametrize(
    ("chips", "size", "dtype"),
    [
        (2, 1, ae.bf16),
        (3, 9001, ae.i32),
        (4, 8192, ae.f32),
        (5, 77, ae.i16),
        (8, 4099, ae.bf16),
    ],
)
def test_chips_in_hbm(backend, chips, size, dtype):
    ctx = ae.Context(chips, backend=backend, spec=ae.ChipSpec(dm_bytes=2048))
    m = ae.axes(P=chips, Q=chips, E=size)
    values = small_integers((chips, chips, size), dtype)
    check(ctx, upload(ctx, values, m("P, Q, E"), "P", "Q, E"), values)


@pytest.mark.parametrize("chips", [3, 4, 7])
@pytest.mark.parametrize("element", ["E", "E # 1008"])
def test_every_chip_gets_the_same_bits(backend, chips, element):
    ctx, m = ae.Context(chips, backend=backend), ae.axes(P=chips, E=1003)
    values = np.random.default_rng(0).standard_normal((chips, 1003), "f4")
    result = all_reduce(ctx, upload(ctx, values, m("P, E"), "P", element))
    result = result.to_host(ctx.pdma, element="P, E").numpy()
    assert (result == result[0]).all()
    np.testing.assert_allclose(result[0], values.sum(axis=0, dtype="f8"), atol=1e-5)


@pytest.mark.parametrize("collective", [all_reduce, reduce_scatter, all_gather, all_to_all])
def test_one_chip_gets_a_copy(backend, collective):
    ctx, values = ae.Context(backend=backend), small_integers(24, ae.f32)
    x = upload(ctx, values, ae.axes(E=24)("E"), "1", "E")
    for each in (x, x.to_dm(ctx.tdma, cluster="1", slice="1 # 64", element="E")):
        result = collective(ctx, each)
        assert result is not each
        assert_same_bits(result.peek("E").data, values)


@pytest.mark.parametrize("is_in_dm", [False, True])
@pytest.mark.parametrize(("chips", "size", "padded"), [(2, 12, 16), (4, 1001, 1024), (4, 3, 16)])
@pytest.mark.parametrize("start", [None, 0, 4])
def test_padded_elements_and_tiles(chips, size, padded, start, is_in_dm):
    ctx, m = ae.Context(chips), ae.axes(P=chips, E=size if start is None else padded)
    values = small_integers(m("P, E").shape, ae.f32)
    x = upload(ctx, values, m("P, E"), "P", f"E # {padded}")
    x = x.to_dm(ctx.tdma, cluster="1", slice="1 # 64", element=x.element) if is_in_dm else x
    if start is not None:
        x = x.view().tile(start, index="E", length=size - size % 2)
        values = values[:, start : start + size - size % 2]
    summed = reduce_scatter(ctx, x)
    for result, expected in [
        (all_reduce(ctx, x), np.broadcast_to(values.sum(0), values.shape)),
        (summed, values.sum(0)),
        (all_gather(ctx, summed), values.sum(0)),
        (all_gather(ctx, x), values),
        (all_to_all(ctx, x), values),
    ]:
        assert result.peek().compressed().tolist() == expected.ravel().tolist()


@pytest.mark.parametrize("op", ["max", "min"])
def test_all_chips_choose_the_same_zero(op):
    ctx, values = ae.Context(2), np.array([[0.0, -0.0], [-0.0, 0.0]], "f4")
    x = upload(ctx, values, ae.axes(P=2, E=2)("P, E"), "P", "E")
    x = x.to_dm(ctx.tdma, cluster="1", slice="1 # 64", element="E")
    assert_same_bits(*all_reduce(ctx, x, op).peek("P", "E").data)


def test_integer_sums_wrap(ctx):
    values = np.random.default_rng(0).integers(-(2**31), 2**31, (4, 64), "i4")
    x = upload(ctx, values, ae.axes(P=4, E=64)("P, E"), "P", "E")
    for each in (x, x.to_dm(ctx.tdma, cluster="1", slice="1 # 64", element="E")):
        assert (all_reduce(ctx, each).peek("P", "E") == values.sum(axis=0, dtype="i4")).all()


def test_refusals(ctx):
    m = ae.axes(P=4, E=6)
    x = ae.HbmTensor.new(ctx, ae.f32, chip="P", element=m("E"))
    loaded = ae.DmTensor.new(
        ctx, ae.f32, chip="P", cluster="1", slice="1 # 64", element=m("E # 12")
    )
    unsigned = ae.HbmTensor.new(ctx, ae.u8, chip="P", element=m("E"))
    for error, message, call in [
        (ae.MappingError, "8-byte words.*pad it to 16", lambda: all_to_all(ctx, loaded)),
        (ae.ArgumentError, "not uint8", lambda: all_reduce(ctx, unsigned)),
        (ae.ArgumentError, "a tensor in HBM or DM", lambda: all_reduce(ctx, np.zeros(4))),
        (ae.ArgumentError, 'op="add"', lambda: all_reduce(ctx, x, "mean")),
        (ae.ArgumentError, "takes a tensor in DM", lambda: all_gather(ctx, x, "cluster")),
        (ae.MappingError, "into 4 equal parts", lambda: reduce_scatter(ctx, x)),
        (
            ae.MappingError,
            "every chip live",
            lambda: all_reduce(ctx, x.view().chip_tile(0, length=3)),
        ),
    ]:
        with refused(error, message, ctx):
            call()
