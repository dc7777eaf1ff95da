"""Hypothesis strategies for mappings."""

import math

from hypothesis import assume
from hypothesis import strategies as st

PADDINGS = ["#", "#", "#{0}", "#{!}"]


def divisors(n):
    return [d for d in range(1, n + 1) if n % d == 0]


@st.composite
def cut(draw, text, size, depth=2):
    """Terms, as (text, size), that together hold every cell of the term `text`."""
    if depth and draw(st.booleans()):
        size += draw(st.integers(0, 5))
        text = f"{text} {draw(st.sampled_from(PADDINGS))} {size}"
    factors = divisors(size)[1:-1]
    if not depth or not factors or draw(st.integers(0, 3)) == 0:
        return [(text, size)]
    n = draw(st.sampled_from(factors))
    return draw(cut(f"{text} / {n}", size // n, depth - 1)) + draw(
        cut(f"{text} % {n}", n, depth - 1)
    )


@st.composite
def layout(draw, wholes, most=6000):
    """The text of a mapping that holds all cells of each (text, size) in `wholes`."""
    terms = [term for text, size in wholes for term in draw(cut(text, size))]
    terms += draw(st.lists(st.sampled_from([("2", 2), ("1 # 2", 2), ("1", 1)]), max_size=1))
    terms = list(draw(st.permutations(terms)))
    if len(terms) > 1 and draw(st.integers(0, 3)) == 0:
        at = draw(st.integers(0, len(terms) - 2))
        (outer, m), (inner, n) = terms.pop(at), terms.pop(at)
        terms = list(draw(st.permutations(terms + draw(cut(f"[{outer}, {inner}]", m * n, 1)))))
    assume(math.prod(size for _, size in terms) <= most)
    return ", ".join(text for text, _ in terms)


@st.composite
def moves(draw):
    """Axis sizes, a source's text and a destination's. Axis X is only in the destination."""
    sizes = {name: draw(st.sampled_from([1, 2, 3, 4, 6, 7, 8, 10, 12, 16])) for name in "ABX"}
    wholes = []
    for name in "AB":
        kept = draw(st.integers(1, sizes[name])) if draw(st.integers(0, 4)) == 0 else sizes[name]
        wholes.append((name if kept == sizes[name] else f"{name} = {kept}", kept))
    extra = [("X", sizes["X"])] if draw(st.integers(0, 3)) == 0 else []
    return sizes, draw(layout(wholes)), draw(layout(wholes + extra))
