"""Plans against the per-cell definition."""

import itertools
import sys

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import accel_emu as ae
from accel_emu.layout import regions
from accel_emu.layout.nest import Loop, Nest, clip, divide
from accel_emu.layout.plan import live_boxes, plan_move

import oracle
import strategies


def assert_plan_is_right(source, destination, broadcast=()):
    moved = sorted(oracle.expand(plan_move(source.digits, destination.digits, "move").nests))
    expected = oracle.pairs(source, destination, broadcast)
    assert [position for position, _ in moved] == list(expected)
    assert all(origin in expected[position] for position, origin in moved)


@settings(max_examples=600)
@given(strategies.moves())
def test_plans_pair_the_same_cells(move):
    sizes, *texts = move
    source, destination = map(ae.axes(**sizes), texts)
    live = sorted(position for (position,) in oracle.expand(live_boxes(source.digits)))
    assert live == [position for position, _ in oracle.cells(source)]
    try:
        assert_plan_is_right(source, destination, "X")
    except ae.MappingError as error:
        assert "no common refinement" in str(error)
        assume(False)


@settings(max_examples=200)
@given(st.data())
def test_any_cut_of_one_axis_moves_to_and_from_the_plain_axis(data):
    size = data.draw(st.integers(1, 60))
    terms = data.draw(st.permutations(data.draw(strategies.cut("A", size, depth=3))))
    m = ae.axes(A=size)
    cut = m(", ".join(text for text, _ in terms))
    assert_plan_is_right(m("A"), cut)
    assert_plan_is_right(cut, m("A"))


HARD_PAIRS = [
    ({"W": 1187, "H": 3}, "W # 1216 / 64, W # 1216 % 64, H", "W, H"),
    ({"W": 1187, "H": 3}, "W # 1216 / 64, H, W # 1216 % 64", "H, W"),
    ({"M": 152}, "M % 76", "M % 76 # 80 / 16, M % 76 # 80 % 16"),
    ({"M": 152}, "M", "M % 76 # 80 % 16, M / 76, M % 76 # 80 / 16"),
    ({"S": 16, "Q": 896}, "S, Q", "Q / 128 # 8, Q / 64 % 2, S / 8, S % 8, Q % 64"),
    ({"H": 480, "L": 6}, "H / 120, H % 120 = 2 # 120, L", "H / 120, 1 # 8, H % 120 = 2, L"),
    ({"H": 480}, "H % 120 = 2", "H % 120 = 4 = 2 #{!} 4"),
    ({"L": 120}, "L % 60", "L / 4 % 15, L % 4 # 16"),
    ({"H": 3840}, "H = 480 # 3840", "H = 480 / 8, H = 480 % 8"),
    ({"H": 3840}, "H = 480 / 8, H = 480 % 8", "H = 480 #{!} 3840"),
    ({"B": 5, "C": 3, "X": 2}, "X, B, C", "[B, C] # 16 / 8, X, [B, C] # 16 % 8"),
]


@pytest.mark.parametrize(("sizes", "one", "other"), HARD_PAIRS)
def test_hard_pairs(sizes, one, other):
    one, other = map(ae.axes(**sizes), (one, other))
    assert_plan_is_right(one, other)
    assert_plan_is_right(other, one)


def test_broadcast_over_part_of_an_axis():
    m = ae.axes(H=64)
    plan = plan_move(m("H / 16").digits, m("H / 4, H % 4").digits, "move")
    assert sorted(oracle.expand(plan.nests)) == [(h, h // 16) for h in range(64)]


@pytest.mark.parametrize(
    ("source", "destination", "message"),
    [
        ("A % 5, A / 5", "A % 3, A / 3", "no common refinement"),
        ("A = 4", "A", "no common refinement"),
        ("A, B", "A", "no place for the source's cells at B=1"),
        ("B", "B / 2", "at B=1"),
        ("A", "A = 14", "at A=14"),
    ],
)
def test_refused_pairs(source, destination, message):
    m = ae.axes(A=15, B=4)
    with pytest.raises(ae.MappingError, match=message):
        plan_move(m(source).digits, m(destination).digits, "move")


def test_planning_40_gb_takes_as_many_steps_as_planning_kilobytes():
    def steps(w, h):
        m = ae.axes(W=8192 * w - 3712, H=16 * h)
        source = m(f"W # {8192 * w} / 8192, H, W # {8192 * w} % 8192").digits
        destination = m("H / 16, W, H % 16").digits
        calls = itertools.count()
        sys.setprofile(lambda *_: next(calls))
        try:
            plan = plan_move(source, destination, "move")
        finally:
            sys.setprofile(None)
        assert plan.cells == (8192 * w - 3712) * 16 * h
        return next(calls)

    assert steps(1901, 170) <= 1.05 * steps(3, 2)


nests = st.builds(
    lambda start, loops: Nest(
        (start, 0), tuple(Loop(n, (s, 7**i)) for i, (n, s) in enumerate(loops))
    ),
    st.integers(0, 40),
    st.lists(st.tuples(st.integers(1, 7), st.integers(0, 30)), max_size=3),
)


@settings(max_examples=300)
@given(nests, nests, st.integers(1, 60))
def test_nest_arithmetic(nest, other, n):
    cells = sorted(oracle.expand([nest]))
    below, rest = (sorted(oracle.expand(part)) for part in clip([nest], 0, n))
    assert (below, rest) == ([c for c in cells if c[0] < n], [c for c in cells if c[0] >= n])
    divided = divide([nest.append()], 0, n, {2: 1})
    assert sorted(oracle.expand(divided)) == sorted((x % n, tag, x // n) for x, tag in cells)
    left = regions.subtract(regions.boxes([nest], 0), regions.boxes([other], 0))
    expected = {x for x, _ in cells} - {x for x, _ in oracle.expand([other])}
    assert {x for (x,) in oracle.expand(left)} == expected
