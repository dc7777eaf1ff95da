"""The cycle model: its fit, its error on kernels that it was not fitted to, and its speed."""

import json
import time

import numpy as np
import pytest
from scipy.optimize import least_squares

import accel_emu as ae

import published
from measure import best, verdict

# Where each fit starts: the book's figure, or a round guess where it has none.
PRIORS = {
    "dma_cycles": 500, "dma_slice_cycles": 1, "port_cycles": 2, "cold_cycles": 500,
    "partial_write_cycles": 50 * 256 / 1358, "merge_cycles": 500, "subword_merge_cycles": 500,
    "pass_cycles": 100, "vector_cycles": 10, "hop_cycles": 1,
}  # fmt: skip
PULL = 0.002  # towards them, which settles a constant that no kernel in the fit shows
PROFILES = {name: published.profile(name) for name in published.KERNELS}


def fit(names):
    def constants(logs):
        return dict(zip(PRIORS, (np.exp(logs) * [*PRIORS.values()]).tolist()))

    def residuals(logs):
        profiles = {name: PROFILES[name].with_speeds(**constants(logs)) for name in names}
        errors = [x for name in names for x in published.errors(name, profiles[name])]
        return [*np.log1p(errors), *PULL * logs]

    def slopes(logs):  # cycles are whole numbers, so the steps must be large
        steps = 0.02 * np.eye(len(logs))
        return (
            np.transpose([np.subtract(residuals(logs + x), residuals(logs - x)) for x in steps])
            / 0.04
        )

    return constants(least_squares(residuals, np.zeros(len(PRIORS)), slopes, max_nfev=12).x)


def worst(name, profile):
    whole, *parts = published.errors(name, profile)
    return whole, max(parts, key=abs)


def test_accuracy(report):
    fitted = fit(PROFILES)
    report.notes += ["Fitted: " + ", ".join(f"{name} {x:.3g}" for name, x in fitted.items())]
    report.notes += ["Errors: makespan, worst event; then both with the kernel left out of the fit"]
    for name, profile in PROFILES.items():
        whole, part = worst(name, profile)
        unseen = worst(name, profile.with_speeds(**fit(PROFILES.keys() - {name})))
        figures = "".join(f"{each:+8.1%}" for each in (whole, part, *unseen))
        met = verdict(abs(whole) <= 0.05 and abs(part) <= 0.15)
        report.notes += [f"  {name:<20}{figures}  targets 5% and 15% {met}"]


def small_steps(ctx, x, rounds):
    for row in range(rounds):
        tile = x.view_mut().tile(row % 64, index="R")
        loaded = tile.to_dm(ctx.tdma, cluster="1", slice="E / 64", element="E % 64")
        stream = ctx.main.begin(loaded).fetch(time="E / 8 % 8", packet="E % 8").collect()
        stream.commit_trim().commit().to_hbm_view(ctx.tdma, tile)


def table(ctx):
    m = ae.axes(R=64, E=4096)
    return ae.HostTensor(np.zeros((64, 4096), "f4"), m("R, E")).to_hbm(ctx.pdma, element="R, E")


def test_recording(report):
    ctx, a = ae.Context(4), np.ones((512, 512), ae.bf16)
    x, replayed = table(ctx), ae.device(replay=True)(lambda x: small_steps(ctx, x, 100))
    for case, work in {
        "3,000 small operations": lambda: small_steps(ctx, x, 1000),
        "replayed ones": lambda: [replayed(x) for _ in range(10)],
        "matmul, 512^3": lambda: ae.workloads.matmul(ctx, a, a),
    }.items():

        def recorded(work=work):
            with ctx.profile():
                work()

        times = best({"plain": work, "recorded": recorded})
        cost = times["recorded"] / times["plain"] - 1
        report.notes += [f"Recording {case} costs {cost:+.1%}; target 5% {verdict(cost < 0.05)}"]


@pytest.mark.parametrize("events", [10**5, 10**6])
def test_scheduling(report, events):
    ctx = ae.Context(backend="timing")
    x, replayed = table(ctx), ae.device(replay=True)(lambda x: small_steps(ctx, x, 333))
    with ctx.profile() as p:
        for _ in range(-(-events // 999)):
            replayed(x)
    started = time.perf_counter()
    assert p.cycles
    seconds = time.perf_counter() - started
    target = f"; target 10 s {verdict(seconds < 10)}" * (events == 10**6)
    report.notes += [f"{len(p.events):,} events are scheduled in {seconds:.2f} s{target}"]


def test_a_model_of_405_billion_weights(report, tmp_path):
    sizes = {"hidden_size": 16384, "intermediate_size": 53248, "vocab_size": 128256}
    counts = {"num_hidden_layers": 126, "num_attention_heads": 128, "num_key_value_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | sizes | counts))
    started, ctx = time.perf_counter(), ae.Context(64, backend="timing")
    with ctx.profile() as p:
        ae.workloads.Llama(ctx, tmp_path).run([0])
    report.notes += [
        f"A token of a 405B model on 64 chips is estimated at {p.seconds:.3g} s, "
        f"in {time.perf_counter() - started:.1f} s"
    ]
