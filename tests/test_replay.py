"""A replayed function against the same function run eagerly: results, errors and the trace."""

import copy
import functools
import gc
import math
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import accel_emu as ae
from accel_emu import cube

from helpers import ONE_SLICE, collected, download, refused, tagged, upload
from oracle import random_bits

M = ae.axes(R=12, E=16, K=3, Big=100 << 10)


def table(ctx, seed=0):
    return upload(ctx, random_bits((12, 16), ae.i32, seed), M("R, E"))


def blank(ctx):
    return ae.HbmTensor.new(ctx, ae.i32, element=M("R, E"))


def plus(ctx, x, amount):
    stream = tagged(collected(ctx.main, x, "1", x.element)).vector_fxp(
        ae.FxpBinaryOp.ADD_FXP, amount
    )
    return stream.vector_final().commit_trim().commit()


def load(ctx, view, element="E"):
    return view.to_dm(ctx.tdma, **ONE_SLICE, element=element)


def move_row(ctx, source, target, row, amount=1):
    x = plus(ctx, load(ctx, source.view().tile(row, index="R")), amount)
    x.to_hbm_view(ctx.tdma, target.view_mut().tile(11 - row, index="R"))
    return {"row": x, "view": target.view().tile(row // 2, index="R"), "next": row + 1}


def seen(value):
    if isinstance(value, dict | tuple | list):
        return [seen(each) for each in (value.values() if isinstance(value, dict) else value)]
    value = int(value) if isinstance(value, np.integer) else value
    return (repr(value), value.peek().tolist()) if hasattr(value, "peek") else (type(value), value)


def compare(backend, body, program, **options):
    """Runs `program(ctx, call)` both ways, and gives how often the replayed body ran."""
    outcomes, runs = [], []

    def counted(*given, **named):
        runs.append(None)
        return body(*given, **named)

    for function in (body, ae.device(replay=True)(counted)):
        ctx, log = ae.Context(backend=backend, **options), []

        def call(*given, ctx=ctx, log=log, function=function, **named):
            result = None
            try:
                result = function(ctx, *given, **named)
                ctx.synchronize()
            except ae.EmulatorError as error:
                log.append((type(error), str(error)))
            log.append(seen([result, [each for each in given if hasattr(each, "peek")]]))
            return result

        log.append(seen(program(ctx, call)))
        outcomes.append((log, list(ctx.trace), ctx.trace.bytes_moved))
    assert outcomes[0] == outcomes[1]
    return len(runs)


def test_one_recording_serves_all_offsets_constants_and_tensors(backend):
    def program(ctx, call):
        return [call(table(ctx, row), table(ctx), row, -row) for row in range(12)]

    assert compare(backend, move_row, program) == 1


def test_offsets_are_checked_on_each_call(backend):
    def program(ctx, call):
        source, target = table(ctx), table(ctx, 1)
        for row, amount in [(3, 1), (12, 1), (-1, 1), (4, 2**31), (np.int64(5), 1)]:
            call(source, target, row, amount)

    assert compare(backend, move_row, program) == 4


def test_a_tensor_that_is_filled_row_by_row_is_recorded_once(backend):
    def program(ctx, call):
        source, target = table(ctx), blank(ctx)
        for row in range(11):
            call(source, target, row)

    assert compare(backend, move_row, program) == 1


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3), st.integers(-1, 12), st.booleans()))
)
def test_any_sequence_of_calls(calls):
    def program(ctx, call):
        whole = table(ctx)
        tensors, kept = [whole, table(ctx, 1), blank(ctx), blank(ctx)], []
        for source, target, row, is_loaded in calls:
            if is_loaded:
                kept.append(load(ctx, tensors[target], "R, E"))
            kept.append(call(tensors[source], tensors[target], row))
        return kept, tensors

    compare("cpu", move_row, program)


def test_other_shapes_and_constants_record_again(backend):
    def body(ctx, x, length, scale):
        rows = load(ctx, x.view().tile(0, index="R", length=length), f"R = {length}, E")
        stream = tagged(collected(ctx.main, rows, "1", rows.element)).vector_fxp_to_fp(31)
        return (
            stream.vector_clip(ae.ClipBinaryOpF32.MIN, scale).vector_final().commit_trim().commit()
        )

    def program(ctx, call):
        for length, scale in [(2, 0.0), (3, 0.0), (2, -0.0)] * 2:
            call(table(ctx), length, scale=scale)

    assert compare(backend, body, program) == 3


def test_python_that_looks_at_an_offset_takes_the_same_path(backend):
    def body(ctx, x, row):
        y = load(ctx, x.view().tile(min(row, 9) % 4, index="R"))
        for _ in range(row if row < 2 else 0):
            y = plus(ctx, y, np.array([row, 5]).sum())
        return y

    assert (
        compare(backend, body, lambda ctx, call: [call(table(ctx), row) for row in range(12)]) == 4
    )


def test_views_and_loaded_tensors_at_any_place_share_a_recording(backend):
    def body(ctx, view, loaded):
        loaded.to_dm_view(ctx.tdma, (x := load(ctx, view)).view_mut())
        plus(ctx, x, 2).to_dm_view(ctx.tdma, loaded.view_mut())
        return load(ctx, view), loaded

    def program(ctx, call):
        x = table(ctx)
        rows = [x.view().tile(row, index="R") for row in range(12)]
        return [call(rows[row], load(ctx, rows[row - 1])) for row in range(12)], x

    assert compare(backend, body, program) == 1


def test_an_argument_that_shares_memory_with_one_that_is_written(backend):
    def body(ctx, x, loaded):
        plus(ctx, loaded, 1).to_hbm_view(ctx.tdma, x.view_mut())
        return plus(ctx, loaded, 0)

    def program(ctx, call):
        x = table(ctx)
        return [call(x, load(ctx, x if n % 3 else table(ctx), "R, E")) for n in range(6)]

    assert compare(backend, body, program) == 2


def test_a_bad_index_stops_a_replay_where_it_stops_the_function(backend):
    def body(ctx, x, index, out):
        load(ctx, x.view().tile(0, index="R")).to_hbm_view(
            ctx.tdma, out.view_mut().tile(0, index="R")
        )
        rows = x.dma_gather_scaled(index, **ONE_SLICE, element="K, E")
        rows.dma_scatter(index, x.view_mut())
        return plus(ctx, rows, 1)

    def program(ctx, call):
        for rows in ([0, 5, 2], [1, 12, 1], [7, 3, 11]):
            call(table(ctx), upload(ctx, np.array(rows, "i4") * 64, M("K")), blank(ctx))

    assert compare(backend, body, program) == 1


def test_capacity_counts_the_tensors_outside_the_call(backend):
    def big(ctx):
        return ae.DmTensor.new(ctx, ae.i8, cluster="1", slice="1 # 64", element=M("Big, 2"))

    def body(ctx, first):
        first.view_mut().tile(0, index="Big", length=4).memset(1, ctx.sub)
        one, other = big(ctx), big(ctx)
        for each in (one, other, one):
            each.view_mut().tile(0, index="Big", length=4).memset(1, ctx.sub)

    def errors(function):
        ctx = ae.Context(backend=backend)
        for _ in range(3):
            given, outside = big(ctx), big(ctx)
            function(ctx, given)
            with pytest.raises(ae.CapacityError) as caught:
                outside.view_mut().memset(0, ctx.sub)
            yield str(caught.value)

    assert [*errors(body)] == [*errors(ae.device(replay=True)(body))]


def test_a_full_hbm_is_refused_as_it_would_be(backend):
    def program(ctx, call):
        x = table(ctx)
        return [call(x) for _ in range(4)]

    spec = ae.ChipSpec(hbm_bytes=4 * 768)
    compare(backend, lambda ctx, x: x.to_hbm(ctx.tdma).to_hbm(ctx.tdma), program, spec=spec)


def test_contractions_and_boxes(backend):
    def body(ctx, x):
        rows = ae.DmTensor.new(ctx, ae.bf16, **ONE_SLICE, element=M("R, E"))
        ctx.tdma.tma_load(ae.TensorMap.tiled(x, (12, 16)), rows.view_mut(), [[[[0, 0]]]])
        trf = collected(
            ctx.sub, rows.reshape(element=ae.axes(N=12, E=16)("N, E")), "N", "E"
        ).to_trf()
        stream = collected(ctx.main, rows, "R", "E").contract_outer(trf, time="R, N", packet="E")
        stream = stream.contract_packet(packet=1).contract_time(time="R, N")
        return stream.contract_lane(ae.LaneMode.INTERLEAVED).commit_trim().commit()

    def program(ctx, call):
        for seed in range(3):
            call(ae.HostTensor.rand(seed, ae.bf16, M("R, E")).to_hbm(ctx.pdma, element="R, E"))

    assert compare(backend, body, program) == 1


@cube.kernel
def double(x: cube.Tensor):
    x[cube.ABSOLUTE_POS] *= 2


def test_what_cannot_be_recorded_runs_each_time(backend):
    values = np.zeros((12, 16), "i4")

    def uploading(ctx, call):
        for values[...] in range(3):
            call()

    assert compare(backend, lambda ctx: upload(ctx, values, M("R, E")), uploading) == 3
    launching = compare(
        backend,
        lambda ctx, x: double.launch(ctx, 1, 192, x),
        lambda ctx, call: [call(table(ctx)) for _ in range(3)],
    )
    assert launching == 3


def test_captured_tensors_are_arguments_too(ctx):
    @ae.device(replay=True)
    def copy(ctx):
        return source.to_hbm(ctx.tdma)

    for seed in range(3):
        source = table(ctx, seed)
        assert copy(ctx).peek().tolist() == source.peek().tolist()


def test_captured_values_are_found_wherever_the_function_reads_them(backend):
    def run(decorate):
        ctx, row = ae.Context(backend=backend), 0
        layers = {"a": table(ctx), "b": table(ctx, 1)}

        def helper():
            return next(layers[key].view().tile(row, index="R") for key in "a")

        def body(pair, default=table(ctx, 2)):  # noqa: B008
            return [load(ctx, helper()), load(ctx, default, "R, E"), load(ctx, pair[0], "R, E")]

        function = decorate(functools.partial(body))
        for step in range(6):
            layers, row = dict(reversed(layers.items())), step // 3
            yield seen(function([table(ctx, step)]))

    assert [*run(ae.device(replay=True))] == [*run(lambda function: function)]


@pytest.mark.parametrize("effect", ["rebinds", "swaps", "appends"])
def test_a_function_that_keeps_a_tensor_runs_each_time(effect):
    def run(decorate):
        ctx, kept = ae.Context(), []
        one, other = (load(ctx, table(ctx, seed), "R, E") for seed in (0, 1))

        @decorate
        def step(ctx):
            nonlocal one, other
            if effect == "appends":
                kept.append(plus(ctx, other, 1))
            one, other = {"rebinds": (plus(ctx, one, 1), other), "swaps": (other, one)}.get(
                effect, (one, other)
            )

        for _ in range(4):
            step(ctx)
        return seen([one, other, kept])

    assert run(ae.device(replay=True)) == run(lambda function: function)


def test_a_count_of_the_calls_is_no_input(ctx):
    calls = 0

    @ae.device(replay=True)
    def copy_of(x):
        nonlocal calls
        calls += 1
        return x.to_hbm(ctx.tdma)

    for _ in range(3):
        copy_of(table(ctx))
    assert calls == 1


def test_an_offset_acts_as_an_integer(backend):
    def body(ctx, x, row):
        match row:
            case int():
                row = +round(math.trunc(copy.deepcopy([row])[0]))
            case _:
                row = 0
        return load(ctx, x.view().tile(row, index="R"))

    assert compare(backend, body, lambda ctx, call: [call(table(ctx), n) for n in range(3)]) == 1


def test_refusals(ctx):
    class Layer:
        weights = table(ctx)

    x = table(ctx)
    for message, body, argument in [
        ("to_host cannot be used inside", lambda ctx, x: download(ctx, x, "R, E"), x),
        ("peek cannot be used inside", lambda ctx, x: x.peek(), x),
        ("array cannot be used inside", lambda ctx, x: x.array, x),
        ("pass it as an argument", lambda ctx, layer: layer.weights.to_hbm(ctx.tdma), Layer()),
        ("pass it as an argument", lambda ctx, layer: load(ctx, layer.weights, "R, E"), Layer()),
        ("takes tensors, integers, constants", lambda ctx, x: None, np.zeros(3)),
        ("changes a list or a dict", lambda ctx, x: x.update(h=x["h"].to_hbm(ctx.tdma)), {"h": x}),
    ]:
        for _ in range(2):
            with refused(ae.ArgumentError, message):
                ae.device(replay=True)(body)(ctx, argument)
    assert download(ctx, x, "R, E").shape == (12, 16)


def test_a_recording_keeps_no_tensor_and_no_context(backend):
    function, ctx = ae.device(chip=1, replay=True)(move_row), ae.Context(backend=backend)
    function(ctx, table(ctx), table(ctx), 0)
    gc.collect()
    assert ctx.hbm.used == 0
    alive = weakref.ref(ctx)
    del ctx
    gc.collect()
    assert alive() is None
