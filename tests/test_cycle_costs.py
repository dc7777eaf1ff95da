"""What each operation is estimated to cost, against published schedules and the book's examples."""

import numpy as np
import pytest

import accel_emu as ae

import published
from helpers import ONE_SLICE, line, refused

WIDE = {"cluster": "1 # 2", "slice": "S"}


def only_event(work, chips=1, **spec):
    ctx = ae.Context(chips, backend="timing", spec=ae.ChipSpec(**spec))
    with ctx.profile() as p:
        work(ctx)
    return p.events[-1], p


@pytest.mark.parametrize("name", published.KERNELS)
def test_published_schedules(name):
    whole, *parts = published.errors(name, published.profile(name))
    assert abs(whole) <= 0.05
    assert max(map(abs, parts)) <= 0.15


@pytest.mark.parametrize("name", published.KERNELS)
def test_each_back_end_gives_the_same_estimate(name, backend):
    assert published.profile(name, backend=backend).events == published.profile(name).events


def test_a_published_broadcast_in_dm():
    def work(ctx):
        m = ae.axes(S=256, H=3840)
        ae.DmTensor.new(ctx, ae.bf16, **ONE_SLICE, element=m("H")).to_dm(ctx.tdma, slice="S")

    assert only_event(work)[0].cycles == pytest.approx(54_432, rel=0.05)


def steps(element, sizes, stages, dtype=ae.i8, slices="1 # 256"):
    """The cycles of a pass, less those that every pass takes."""

    def work(ctx):
        m = ae.axes(**sizes)
        x = ae.DmTensor.new(ctx, dtype, cluster="1", slice=m(slices), element=m(element))
        stages(ctx.main.begin(x)).commit_trim().commit()

    return only_event(work)[0].cycles - ae.RNGD.pass_cycles


@pytest.mark.parametrize(("time", "packet", "reads"), [("A, B", "C", 24), ("A, C", "B", 24 * 32)])
def test_a_fetch_reads_what_is_consecutive(time, packet, reads):
    def stages(stream):
        return stream.fetch(time=time, packet=packet).collect()

    assert steps("A, B, C", {"A": 3, "B": 8, "C": 32}, stages) == reads


def test_a_switch_takes_its_ring_times_its_flits():
    """The book's example of Broadcast1, 32 x 64 x 2."""

    def stages(stream):
        config = ae.SwitchConfig.Broadcast1(slice1=4, slice0=8)
        return stream.fetch(time="T", packet="E").switch(config).collect()

    assert steps("T, E", {"S": 256, "T": 64, "E": 64}, stages, slices="S") == 4096


@pytest.mark.parametrize(("outer", "flits", "cycles"), [(2, 2, 48), (2, 4, 128), (4, 2, 80)])
def test_the_books_transposes(outer, flits, cycles):
    def stages(stream):
        return stream.fetch(time="N, R, F", packet="C").collect().transpose(packet="R # 32")

    assert steps("N, R, F, C", {"N": outer, "R": 8, "F": flits, "C": 8}, stages) == cycles


def test_a_large_load_runs_at_the_rate_of_its_ports_or_of_hbm():
    def rate(cluster, clusters):
        m = ae.axes(C=clusters, S=256, E=1 << 19)
        event, _ = only_event(
            lambda ctx: ae.HbmTensor.new(ctx, ae.i8, element=m("C, S, E")).to_dm(
                ctx.tdma, cluster=cluster, slice="S", element="E"
            )
        )
        return event.nbytes / event.cycles

    assert rate("C # 2", 1) == pytest.approx(8 * 256 / ae.RNGD.port_cycles, rel=0.02)
    assert rate("C", 2) == pytest.approx(ae.RNGD.hbm_bytes_per_cycle, rel=0.02)


def test_a_views_offset_counts_towards_its_alignment():
    def store(start):
        def work(ctx):
            m = ae.axes(S=256, E=2048)
            x = ae.DmTensor.new(ctx, ae.i8, **WIDE, element=m("E = 1024"))
            out = ae.HbmTensor.new(ctx, ae.i8, element=m("S, E"))
            x.to_hbm_view(ctx.tdma, out.view_mut().tile(start, index="E", length=1024))

        return only_event(work)[0].cycles

    assert store(0) == store(768) < store(8) / 5


def test_the_link_between_chips_is_the_users_to_set():
    def shuffle(ctx):
        x = ae.HbmTensor.new(ctx, ae.i8, chip="P", element=ae.axes(P=4, E=1 << 26)("E"))
        ctx.tdma.hbm_chip_shuffle(x, [1, 2, 3, 0])

    (slow, p), (fast, _) = (only_event(shuffle, 4, link_bytes_per_cycle=n) for n in (16, 64.0))
    assert (slow.cycles, fast.cycles) == pytest.approx((1 << 22, 1 << 20), rel=0.01)
    assert p.with_speeds(link_bytes_per_cycle=64).events[-1] == fast
    with refused(ae.ArgumentError, "lanes is not among clock_hz"):
        p.with_speeds(lanes=4)
    with refused(ae.ArgumentError, "must be positive"):
        ae.ChipSpec(link_bytes_per_cycle=float("nan"))


def test_following_the_advice_saves_about_what_it_says():
    ctx, m = ae.Context(), ae.axes(S=256)
    x = ae.HostTensor(np.arange(256).astype(ae.bf16), m("S")).to_hbm(ctx.pdma, element="S")
    x = x.to_dm(ctx.tdma, **WIDE, element="1 # 4")
    with ctx.profile() as before:
        _, number = x.to_hbm(ctx.tdma, element="S"), line()
    (advice,) = before.advice
    assert advice.site == (__file__, number)
    assert "256 unaligned 2-byte writes and takes 98% of the time; gather into" in advice.message
    with ctx.profile() as after:
        stream = ctx.main.begin(x).fetch(time="1", packet="1 # 4")
        stream = stream.switch(ae.SwitchConfig.Broadcast1(slice1=256, slice0=1), slice="1 # 256")
        row = stream.collect().transpose(packet="S % 4 # 16").commit_trim().commit(element="S")
        stored = row.to_hbm(ctx.tdma, element="S")
    assert stored.peek().tolist() == [*range(256)]
    assert before.compare(after).saving == pytest.approx(advice.saving, rel=0.05)


def test_copies_for_two_clusters_get_no_advice_to_switch():
    def work(ctx):
        x = ae.HbmTensor.new(ctx, ae.i8, element=ae.axes(S=256, E=1 << 16)("S, E"))
        x.to_dm(ctx.tdma, cluster="2", slice="S", element="E")

    assert not only_event(work)[1].advice


def test_a_transposing_move_costs_a_partial_write_for_each_cell():
    def work(ctx):
        x = ae.HbmTensor.new(ctx, ae.i8, element=ae.axes(A=1024, B=1024)("A, B"))
        x.to_hbm(ctx.tdma, element="B, A")

    each = only_event(work)[0].cycles / 2**20
    assert each == pytest.approx(ae.RNGD.partial_write_cycles, rel=0.05)


def test_an_all_reduce_sends_each_chips_bytes_about_twice():
    def work(ctx):
        x = ae.HbmTensor.new(ctx, ae.f32, chip="P", element=ae.axes(P=64, E=1 << 22)("E"))
        ae.workloads.all_reduce(ctx, x)

    _, p = only_event(work, 64, link_bytes_per_cycle=np.int64(32))
    assert p.cycles == pytest.approx(2 * 2**24 / 32, rel=0.05) and "Assumed between" in str(p)


def test_other_advice():
    def broadcast(ctx):
        x = ae.HbmTensor.new(ctx, ae.i8, element=ae.axes(S=256, E=8192)("E"))
        x.to_dm(ctx.tdma, **WIDE, element="E")

    def narrow(ctx):
        x = ae.HbmTensor.new(ctx, ae.i8, element=ae.axes(E=1 << 19)("E"))
        x.to_dm(ctx.tdma, **ONE_SLICE, element="E")

    def piecemeal(ctx):
        x = ae.HbmTensor.new(ctx, ae.i8, element=ae.axes(R=50, S=256, E=256)("R, S, E"))
        for row in range(50):
            x.view().tile(row, index="R").to_dm(ctx.tdma, **WIDE, element="E")

    for work, finding in [
        (broadcast, "reads the same bytes for 256 slices"),
        (narrow, "uses 1 of a cluster's 256 slices"),
        (piecemeal, "starts 50 times"),
    ]:
        assert finding in only_event(work)[1].advice[0].message
