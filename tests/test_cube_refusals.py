"""Python that a kernel cannot hold is refused, with its line."""

import linecache

import numpy as np
import pytest

import accel_emu as ae
from accel_emu import cube

from helpers import fails_here

TABLE = [1, 2]


def unmarked(x):
    return x


@cube.function
def endless(n):
    return 1 if n < 2 else n * endless(n - 1)  # here


@cube.function
def appends(items):
    items.append(1)  # here


@cube.kernel
def bad(case: cube.Constexpr[str], x, y):
    i = cube.UNIT_POS
    if case == "Python's Try":
        try:  # here
            x[0] = 1
        finally:
            pass
    elif case == "Python's Raise":
        raise ValueError  # here
    elif case == "`missing` is not defined":
        x[0] = missing  # noqa: F821  # here
    elif case == "not assigned on every path":
        if i:
            sometimes = 1
        x[0] = sometimes  # here
    elif case == "is `x` on one path and `y` on another":
        (x if i else y)[0] = 1  # here
    elif case == "unmarked is plain Python":
        unmarked(i)  # here
    elif case == "a recursion must end":
        endless(x.len())
    elif case == "open.. cannot be called":
        open("file")  # noqa: SIM115  # here
    elif case == "must be known when the kernel is compiled":
        cube.Shared.new_slice(ae.f32, x.len())  # here
    elif case == "an index must be an integer, not f32":
        x[i / 2] = 1  # here
    elif case == "memory is indexed flat":
        x[i, 0] = 1  # here
    elif case == "2654435761 does not fit i32":
        x[0] = i * 2654435761  # here
    elif case == "a kernel returns nothing":
        return x[0]  # here
    elif case == "has another name too":
        mine = []
        appends(mine)
    elif case == "lives outside this function":
        TABLE[0] = 5  # here
    elif case == "neither true nor false":
        if x.with_vector_size(4)[0] > 0:  # here
            pass
    elif case == "use with_vector_size.4.":
        y[0] = x.with_vector_size(4)[0]  # here
    elif case == "at most 4,096 passes":
        for _ in cube.unroll(10**12):  # here
            pass
    elif case == "AttributeError: .* 'size'":
        y[0] = (
            1 + x.size  # here
        )  # fmt: skip
    elif case == "used after its free":
        stage = cube.Shared.new_slice(ae.f32, 4)
        stage.free()
        stage[0] = 1  # here
    elif case == "must be freed in the branch":
        stage = cube.Shared.new_slice(ae.f32, 4)
        if i:
            stage.free()  # here
    elif case == "`is` cannot compare":
        x[0] = (i == 1) is True  # here
    elif case == "is no Python number":
        x[0] = isinstance(i, int)  # here
    elif case == "would change its object once":
        np.zeros(2).fill(1)  # here
    elif case == "shape is a method":
        x[0] = x.shape[0]  # here
    elif case == "list has another name":
        one = other = [0]  # noqa: F841
        one += [1]  # here
    elif case == "`outer` lives outside":
        outer = []
        (lambda: outer.append(1))()  # here
    elif case == "holds f32, not i32":
        x.downcast(ae.i32)  # here


BAD_CASES = [
    line.split('"')[1] for line in linecache.getlines(__file__) if "if case == " in line[:18]
]


@pytest.mark.parametrize("case", BAD_CASES)
def test_what_cannot_be_compiled_is_quoted(case):
    with fails_here(ae.KernelError, case) as caught:
        bad.launch(ae.Context(backend="cpu"), 1, 2, case, np.zeros(4, "f4"), np.zeros(4, "f4"))
    assert str(caught.value).endswith(linecache.getline(*caught.value.site).strip())
