"""Schedules, their reports and their files, and the back end with no data."""

import itertools
import json
import subprocess
import sys
import tracemalloc
import weakref

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import accel_emu as ae
from accel_emu.cli.main import app
from accel_emu.workloads import Llama, all_reduce, conv2d

import llama_oracle
import published
from helpers import collected, line, refused, upload

M = ae.axes(P=2, R=16, S=64, E=64)
WHERE = {"cluster": "1", "slice": "S"}
HOSTILE = '<b>$\\x$"\x1b[31m&.py'


def rows(ctx, in_dm):
    if in_dm:
        return ae.DmTensor.new(ctx, ae.i32, chip="P", **WHERE, element=M("R, E"))
    return ae.HbmTensor.new(ctx, ae.i32, chip="P", element=M("S, R, E"))


def copy(ctx, source, target, engine):
    if target.memory.label == "HBM":
        source.to_hbm_view(ctx.tdma, target)
    elif source.memory.label == "HBM" or engine == "tdma":
        source.to_dm_view(ctx.tdma, target)
    else:
        time = str(source.element).split(" # ")[0] + ", E / 8"
        collected(getattr(ctx, engine), source, time, "E % 8").commit_trim().commit_view(target)


tensors, starts = st.integers(0, 3), st.integers(0, 13)
copies = st.tuples(
    tensors, starts, tensors, starts, st.integers(1, 3), st.sampled_from([None, 0, 1]),
    st.sampled_from(["tdma", "main", "sub"]),
)  # fmt: skip


@settings(max_examples=60)
@example(
    [(1, 0, 1, 1, 1, None, "tdma")]
    + [(1, row, 2, 0, 1, None, "sub") for row in range(2, 8)]
    + [(1, 9, 1, 0, 1, None, "tdma"), (1, 0, 3, 0, 1, None, "main")]
)
@given(st.lists(copies, min_size=1, max_size=40))
def test_a_schedule_keeps_the_programs_meaning(program):
    ctx, touched = ae.Context(2, backend="timing"), []
    held = [rows(ctx, in_dm) for in_dm in (0, 1, 1, 1)]
    with ctx.profile() as p:
        for source, first, target, to, length, chip, engine in program:
            views = [
                held[source].view().tile(first, index="R", length=length),
                held[target].view_mut().tile(to, index="R", length=length),
            ]
            copy(ctx, *(x if chip is None else x.chip_tile(chip) for x in views), engine)
            reads, writes = (
                {(tensor, row) for row in range(at, at + length)}
                for tensor, at in [(source, first), (target, to)]
            )
            touched += [(each, reads, writes) for each in ((0, 1) if chip is None else (chip,))]
    assert sorted(event.chip for event in p.events) == sorted(chip for chip, *_ in touched)
    for chip in (0, 1):
        events, uses = [x for x in p.events if x.chip == chip], [x for x in touched if x[0] == chip]
        for (a, (_, read, written)), (b, (_, reads, writes)) in itertools.combinations(
            zip(events, uses), 2
        ):
            if written & (reads | writes) or read & writes:
                assert a.end <= b.start
            if a.engine == b.engine:
                assert a.end <= b.start or b.end <= a.start
    ends = [1003, *(event.end for event in p.critical_path)]
    assert [event.start for event in p.critical_path] == ends[:-1]
    assert ends[-1] == max(event.end for event in p.events) == p.cycles - 600


def pipeline(ctx, x, cells=64, rounds=4):
    for row in range(rounds):
        tile = x.view_mut().tile(row, index="R")
        loaded = tile.to_dm(ctx.tdma, **WHERE, element=f"E # {cells}")
        done = collected(ctx.main, loaded, "E / 8", "E % 8").commit_trim().commit()
        done.to_hbm_view(ctx.tdma, tile)
    return done


def test_loads_run_ahead_only_as_far_as_dm_has_room():
    def profile(cells):
        x = rows(ctx := ae.Context(2, backend="timing"), False)
        with ctx.profile() as p:
            pipeline(ctx, x, cells)
        return p, [event for event in p.events if event.chip == 0]

    (roomy, early), (full, late) = profile(64), profile(100_000)
    assert early[3].start < early[1].end and late[3].start >= late[1].end
    assert (roomy.peak_dm_bytes, full.peak_dm_bytes) == (512, 400_256)
    busy = sum(event.cycles for event in early if event.engine == "tdma")
    assert roomy.utilisation["tdma"] == pytest.approx(busy / roomy.cycles)


def test_chips_wait_for_each_other_only_where_they_exchange_data():
    x = rows(ctx := ae.Context(2, backend="timing"), False)
    with ctx.profile() as p:
        for chip in (0, 0, 1):
            x.view().chip_tile(chip).to_hbm_view(ctx.tdma, x.view_mut().chip_tile(chip))
        ctx.tdma.hbm_chip_shuffle(x, [1, 0])
    first, second, other, *shuffles = p.events
    assert first.start == other.start
    assert [(x.chip, x.start) for x in shuffles] == [(0, second.end), (1, second.end)]


def test_a_replay_has_the_profile_of_the_plain_function(backend):
    def events(function):
        x = rows(ctx := ae.Context(2, backend=backend, check=False), False)
        function(ctx, x)
        with ctx.profile() as p:
            for _ in range(3):
                function(ctx, x).to_dm(ctx.tdma)
        return p.events, p.peak_dm_bytes

    assert events(ae.device(replay=True)(pipeline)) == events(pipeline)


def test_every_kind_of_operation_has_an_event_on_the_timing_back_end():
    def events(backend):
        ctx, m = ae.Context(2, backend=backend), ae.axes(P=2, R=16, S=64, E=64, K=64)
        with ctx.profile() as p:
            x = upload(ctx, np.zeros((2, 16, 64), "f4"), m("P, R, E"), "P", "R, E")
            index = upload(ctx, np.zeros((2, 64), "i4"), m("P, K"), "P", "K")
            found = x.dma_gather_scaled(index, cluster="1", slice="K", element="E")
            all_reduce(ctx, found).dma_scatter(index, x.view_mut())
            found.view_mut().memset(1.0, ctx.sub)
            tmap = ae.TensorMap.tiled(x, (1, 64))
            ctx.tdma.tma_load(tmap, found.view_mut(), [[[[0, 0]]]])
            ctx.tdma.tma_store(tmap, found.view(), [[[[0, 0]]]])
            all_reduce(ctx, x)
        assert sum(x.nbytes for x in p.events) == ctx.trace.bytes_moved.total()
        assert len(p.events) >= len(ctx.trace) and all(event.cycles > 0 for event in p.events)
        routes = {event.operation: event.route for event in p.events}
        assert (routes["dma_gather_scaled"], routes["dma_scatter"]) == ("HBM -> DM", "DM -> HBM")
        return p.events

    assert events("timing") == events("cpu")


def test_the_timing_back_end_has_rules_and_no_values():
    ctx, m = ae.Context(64, backend="timing"), ae.axes(P=64, E=40 << 30)
    x = ae.HbmTensor.new(ctx, ae.i8, chip="P", element=m("E"))
    with refused(ae.CapacityError, "HBM holds"):
        x.to_hbm(ctx.tdma)
    tile = x.view().tile(0, index="E", length=64)
    for read in [
        tile.peek,
        lambda: tile.to_host(ctx.pdma, element="P, E = 64"),
        lambda: x.array,
        lambda: np.from_dlpack(x),
        lambda: conv2d(ctx, np.ones((1, 1, 2, 2)), np.ones((1, 1, 1, 1))),
    ]:
        with pytest.raises(ae.BackendError, match="holds no values"):
            read()


def test_a_model_is_planned_from_its_configuration_alone(tmp_path):
    def cycles(backend):
        model = Llama(ctx := ae.Context(2, backend=backend), tmp_path, 8)
        with ctx.profile() as p:
            model.run([1, 2, 3])
        return p.cycles

    llama_oracle.save(tmp_path)
    expected = cycles("cpu")
    options = ["generate", str(tmp_path), "--prompt", "abc", "--chips", "2", "--profile"]
    result = CliRunner().invoke(app, [*options, "--max-new-tokens", "2", "--json"])
    assert json.loads(result.stdout)["token_ids"] and "kernels.py:" in result.stderr
    (tmp_path / "model.safetensors").unlink()
    assert cycles("timing") == expected
    assert f"{expected:,} cycles" in CliRunner().invoke(app, [*options, "--backend=timing"]).stdout


def test_a_profile_keeps_no_tensor_and_a_run_outside_one_keeps_nothing():
    x = rows(ctx := ae.Context(2, backend="timing"), False)
    with ctx.profile() as p:
        alive = weakref.ref(pipeline(ctx, x)._ref.storage)
    assert alive() is None and len(p.events) == 24
    tracemalloc.start()
    sizes = []
    for _ in range(2):
        for _ in range(400):
            pipeline(ctx, x)
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 50_000


def test_profiles_nest_and_have_figures_only_once_they_end(ctx):
    with ctx.profile() as outer:
        upload(ctx, np.zeros(64), M("E"))
        with ctx.profile(host=False) as inner, refused(ae.ArgumentError, "block has ended"):
            _, number = ae.HostTensor(np.zeros(64), M("E")).to_hbm(ctx.pdma, element="E"), line()
            _ = inner.cycles
    assert (len(outer.events), inner.cycles, inner.events[0].site.line) == (2, 0, number)
    assert outer.cycles > 0 and "0 cycles" in str(inner)
    with refused(ae.ArgumentError, "records once"), outer:
        pass


def test_a_trace_follows_the_trace_event_format(tmp_path):
    x = rows(ctx := ae.Context(2, backend="timing"), False)
    with ctx.profile() as p:
        pipeline(ctx, x)
    p.save_trace(path := tmp_path / "trace.json")
    records = json.loads(path.read_text())["traceEvents"]
    names = {(x["name"], x["pid"], x["tid"]): x["args"]["name"] for x in records if x["ph"] == "M"}
    slices = [x for x in records if x["ph"] == "X"]
    assert len(names) + len(slices) == len(records)
    found = [
        (
            *(names[f"{kind}_name", x["pid"], x["tid"]] for kind in ("process", "thread")),
            x["name"], round(x["ts"] * 1e3), round(x["dur"] * 1e3),  # microseconds, at 1 GHz
        )
        for x in slices
    ]  # fmt: skip
    assert sorted(found) == sorted(
        (f"chip {x.chip} (estimate)", x.engine, x.operation, x.start, x.cycles) for x in p.events
    )
    with refused(ae.ArgumentError, "cannot write"):
        p.save_trace(tmp_path)


def test_names_stay_text(tmp_path):
    x = rows(ctx := ae.Context(2, backend="timing", spec=ae.ChipSpec(name=HOSTILE)), False)
    with ctx.profile() as p:
        exec(compile("x.to_hbm(ctx.tdma)", HOSTILE, "exec"), {"x": x, "ctx": ctx})
    assert "\x1b" not in str(p) and '<b>$\\x$"\\x1b[31m&.py:1' in str(p)
    assert "<b>" not in p._repr_html_() and "&lt;b&gt;$\\x$&quot;" in p._repr_html_()
    p.save_trace(tmp_path / "trace.json")
    records = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert records[-1]["args"]["line"] == f"{HOSTILE}:1"
    assert p.plot()._repr_png_().startswith(b"\x89PNG")


def test_two_profiles_are_compared():
    slow, fast = published.profile("gemv"), published.profile("rmsnorm")
    comparison = slow.compare(fast)
    assert comparison.speedup == pytest.approx(slow.cycles / fast.cycles)
    for text in (str(comparison), comparison._repr_html_()):
        assert "Estimate" in text and f"{slow.cycles:,}" in text and f"{fast.cycles:,}" in text


SCRIPT = """\
import sys
import accel_emu as ae
for chips in (1, 2, 3)[: int(sys.argv[1])]:
    ctx = ae.Context(chips)
    x = ae.HbmTensor.new(ctx, ae.f32, element=ae.axes(E=4096)("E")).to_hbm(ctx.tdma)
x.peek()
"""


def test_the_command(tmp_path):
    def run(*arguments):
        command = [sys.executable, "-m", "accel_emu", "profile", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    (tmp_path / "job.py").write_text(SCRIPT)
    result = run("--trace", "t.json", "--plot", "t.svg", "job.py", "2")
    assert result.returncode == 0 and result.stdout.count("job.py:5  to_hbm") == 2
    assert {path.name for path in tmp_path.glob("t*")} == {
        f"t-{n}.{kind}" for n in (1, 2) for kind in ("json", "svg")
    }
    result = run("--backend", "timing", "job.py", "1")
    assert result.returncode == 1 and "Estimate: " in result.stdout
    assert "job.py:6: " in result.stderr and "holds no values" in result.stderr


@pytest.mark.parametrize("backend", ["cpu", "timing"])
def test_the_matmul_command(tmp_path, backend):
    np.save(path := tmp_path / "a.npy", np.ones((40, 40), "f4"))
    result = CliRunner().invoke(
        app, ["matmul", *[str(path)] * 2, "--profile", "--backend", backend]
    )
    assert "of peak multiplications" in result.stdout and "matrix_product.py:" in result.stdout
