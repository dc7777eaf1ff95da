import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import accel_emu as ae
from accel_emu import Padding

import oracle
import strategies
from helpers import refused

m = ae.axes(A=8, B=512, C=13, D=61, M=152)


@pytest.mark.parametrize(
    ("text", "size", "position", "cell"),
    [
        ("A, B", 4096, 519, {"A": 1, "B": 7}),
        ("B / 64, B % 32, B / 32 % 2", 512, 67, {"B": 97}),
        ("C, D # 64", 832, 60, {"C": 0, "D": 60}),
        ("C, D # 64", 832, 61, Padding.TOP),
        ("D #{*} 64", 64, 63, Padding.TOP),
        ("D #{0} 64", 64, 61, Padding.ZERO),
        ("D = 2 #{!} 4 # 6", 6, 3, Padding.BOTTOM),
        ("D = 2 #{!} 4 # 6", 6, 4, Padding.TOP),
        ("1 #{!} 2, A # 10", 20, 19, Padding.BOTTOM),
        ("C, D = 2", 26, 3, {"C": 1, "D": 1}),
        ("4, A,", 32, 27, {"A": 3}),
        ("1", 1, 0, {}),
        ("(A, C) / 13", 8, 5, {"A": 5, "C": 0}),
        ("[A, C] # 112 / 16, [A, C] # 112 % 16", 112, 27, {"A": 2, "C": 1}),
        ("M / 76, M % 76 # 80 / 16, M % 76 # 80 % 16", 160, 75, {"M": 75}),
        ("M / 76, M % 76 # 80 / 16, M % 76 # 80 % 16", 160, 76, Padding.TOP),
        ("M / 76, M % 76 # 80 / 16, M % 76 # 80 % 16", 160, 80, {"M": 76}),
    ],
)
def test_cells(text, size, position, cell):
    assert (m(text).size, m(text).map(position)) == (size, cell)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected an axis"),
        ("A B", "column 3: expected an operator"),
        ("[A, B", "expected an operator, ',' or ']'"),
        ("A,, B", "expected an axis"),
        ("A / B", "expected a number"),
        ("A / 0", "between 1 and"),
        ("A / 3", "pad it first: `A # 9 / 3`"),
        ("A % 16", "16 does not divide 8"),
        ("A = 9", "only shrinks"),
        ("A # 7", "only grows"),
        ("A #{1} 9", "expected a number"),
        ("Z", "unknown axis Z; the axes are A, B"),
        ("[" * 40 + "A" + "]" * 40, "more than 32 deep"),
        ("A" + " / 1" * 40, "more than 32 deep"),
        ("A, " * 5000, "the limit is 4096"),
        ("B, " * 8, r"more than 2\*\*62"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_text(text, message):
    with refused(ae.MappingError, message):
        m(text)


@pytest.mark.parametrize("size", [0, -1, 2.0, "4", None])
def test_bad_axis_size(size):
    with refused(ae.MappingError, "axis A needs a size"):
        ae.axes(A=size)


def test_position_out_of_range():
    for position in (-1, 8):
        with refused(ae.OutOfBoundsError, "8 positions"):
            m("A").map(position)


@settings(max_examples=500)
@given(st.text("AB[]() ,/%=#{}!0124²é$", max_size=16))
def test_any_text_parses_or_is_refused(text):
    try:
        mapping = m(text)
    except ae.MappingError:
        return
    assert m(str(mapping)) == mapping


@settings(max_examples=200)
@given(strategies.moves())
def test_normal_form_keeps_the_cells(move):
    sizes, text, _ = move
    axes = ae.axes(**sizes)
    mapping = axes(text)
    assert axes(str(mapping)) == mapping
    normal = axes(str(mapping.with_digits(mapping.digits)))
    assert list(oracle.cells(normal)) == list(oracle.cells(mapping))
    assert normal.size == mapping.size


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("B", "B / 64, B % 64"),
        ("A", "1, [A, C] / 13, 1"),
        ("C", "[A, C] % 13"),
        ("C # 16", "C # 16 / 4, C # 16 % 4"),
        ("A # 16", "1 # 2, A"),
        ("A # 10, C", "[A, C] # 130"),
        ("1 # 8", "A = 1 # 8"),
    ],
)
def test_equivalent(one, other):
    assert m(one).equivalent(m(other))
    assert not m(one).equivalent(m(f"{other}, 1 # 2"))


def test_text_is_read_against_the_operands_axes(ctx):
    tensor = ae.HbmTensor.new(ctx, ae.i8, element=ae.axes(A=4, X=2)("A"))
    assert tensor.to_hbm(ctx.tdma, element="X, A").element.size == 8
    with refused(ae.MappingError, "axis A has size 4 in one mapping and 8"):
        tensor.to_hbm(ctx.tdma, element=m("A"))
    with refused(ae.MappingError, "pass a mapping made by ae.axes"):
        ae.HbmTensor.new(ctx, ae.i8, element="A")
    with refused(ae.MappingError, "`A / 2` and `A % 4` overlap"):
        ae.HbmTensor.new(ctx, ae.i8, element=m("A / 2, C, A % 4"))


def test_errors_cross_process_boundaries():
    with pytest.raises(ae.MappingError) as caught:
        m("A B")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.column) == (str(caught.value), 3)
