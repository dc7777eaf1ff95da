"""Plans joined end to end, and the order of a fold, against lists of their cells."""

import math
from collections import defaultdict

import numpy as np
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import accel_emu as ae
from accel_emu.layout import sequences
from accel_emu.layout.composition import compose
from accel_emu.layout.nest import Loop, Nest, clip, divide
from accel_emu.layout.plan import plan_move

from helpers import collected, filled, tagged
from oracle import expand
from strategies import layout

SIZES = st.sampled_from([2, 3, 4, 6, 7, 8, 12])


@settings(max_examples=300)
@given(SIZES, SIZES, st.data())
def test_a_composed_plan_does_both_moves(a, b, data):
    m = ae.axes(A=a, B=b)
    first, second, third = (m(data.draw(layout([("A", a), ("B", b)], 2000))) for _ in range(3))
    try:
        earlier, later = (
            plan_move(first.digits, second.digits, ""),
            plan_move(second.digits, third.digits, ""),
        )
    except ae.MappingError:
        assume(False)
    sources = dict(expand(earlier.nests))
    expected = sorted((end, sources[middle]) for end, middle in expand(later.nests))
    assert sorted(expand(compose(later, earlier).nests)) == expected


@settings(max_examples=100)
@given(SIZES, SIZES, st.data())
def test_a_pass_over_any_mappings(a, b, data):
    ctx, m = ae.Context(backend="cpu"), ae.axes(A=a, B=b, P=2)
    texts = (data.draw(layout([("A", a), ("B", b)], 250)) for _ in range(3))
    stored, time, register = (text.replace("#{!}", "#").replace("#{0}", "#") for text in texts)
    (x, one), (y, other) = (filled(ctx, m("A, B, P"), seed=seed) for seed in (0, 1))
    try:
        one, other = (
            t.to_dm(ctx.tdma, cluster="1", slice="1 # 64", element=f"{stored}, P")
            for t in (one, other)
        )
        vrf = collected(ctx.sub, other, register, "P").to_vrf()
        stream = tagged(collected(ctx.main, one, time, "P")).vector_fxp(ae.FxpBinaryOp.SUB_FXP, vrf)
    except ae.EmulatorError as error:
        assert "no common refinement" in error.message or "loops" in error.message
        assume(False)
    np.testing.assert_array_equal(
        stream.vector_final().commit_trim().commit().peek().filled(0), x - y
    )


def walk(steps, counters=()):
    """Each cell of a level, with its operands' offsets."""
    for step in steps:
        if isinstance(step, sequences.Run):
            for counter in range(step.extent):
                yield from walk(step.steps, (*counters, counter))
        else:
            yield step.offsets + np.dot(counters, np.reshape(step.strides, (-1, 2))), step, counters


@settings(max_examples=200)
@given(st.lists(st.integers(2, 5), min_size=3, max_size=5), st.data())
def test_a_tree_visits_each_results_cells_in_order(extents, data):
    # The columns are the result, the source, the order, and a sum that cuts the nest raggedly.
    folded = [data.draw(st.booleans()) for _ in extents]
    loops = []
    for at, extent in enumerate(extents):
        step = math.prod(n for n, same in zip(extents[:at], folded) if same == folded[at])
        source, ragged = data.draw(st.integers(0, 40)), data.draw(st.integers(0, 6))
        loops.append(Loop(extent, (step * (not folded[at]), source, step * folded[at], ragged)))
    nests = clip([Nest((0,) * 4, tuple(loops))], 3, data.draw(st.integers(1, 40)))[0]
    nests = [nest.select(0, 1, 2) for nest in divide(nests, 1, data.draw(st.integers(5, 99)))]
    expected, found = defaultdict(list), {}
    for result, source, _ in sorted(expand(nests), key=lambda cell: cell[2]):
        expected[result].append(source)
    for tree, starts in sequences.trees(nests, 2).items():
        steps = (tree.cell,)
        for extent in reversed(tree.extents):
            steps = (sequences.Run(extent, steps),)
        for start in starts:
            for at, cell, counters in walk(steps):
                assert start[0] + at[0] not in found
                found[start[0] + at[0]] = [start[1] + x[1] for x, *_ in walk(cell.steps, counters)]
    assert found == expected
