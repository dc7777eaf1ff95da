"""A kernel never runs stale code, wherever its source and the values that it read came from."""

import collections
import dataclasses
import linecache
import sys
import types

import numpy as np
import pytest

import accel_emu as ae
from accel_emu import cube

SCALE, TABLE, SETTINGS = 2, [1, 2], types.SimpleNamespace(offset=100)


@cube.function
def helper():
    return SCALE


def plain():
    return TABLE[1]


@cube.function
def other_helper():
    return -1


def test_whatever_a_kernel_read_may_change(monkeypatch):
    ctx, out, captured, module = ae.Context(backend="cpu"), np.zeros(6), 7, sys.modules[__name__]

    @cube.kernel
    def kernel(out, option: cube.Constexpr):
        for n, value in enumerate([helper(), TABLE[0], plain(), SETTINGS.offset, captured]):
            out[n] = value
        out[5] = option[0] // 2

    def launch(option=(5,)):
        kernel.launch(ctx, 1, 1, out, option)
        return out.tolist()

    monkeypatch.setattr(module, "TABLE", [1, 2])
    assert launch() == launch() == [2, 1, 2, 100, 7, 2]
    monkeypatch.setattr(module, "SCALE", 2.5)
    assert launch()[0] == 2.5
    TABLE[0] = 10
    assert launch()[1] == 10
    TABLE[1] = 20
    assert launch()[2] == 20
    monkeypatch.setattr(SETTINGS, "offset", 101)
    assert launch()[3] == 101
    captured = 8
    assert launch()[4] == 8
    option = [9]
    assert launch(option)[5] == 4
    option[0] = 3
    assert launch(option)[5] == 1
    monkeypatch.setattr(helper.python, "__code__", other_helper.python.__code__)
    assert launch()[0] == -1
    monkeypatch.setattr(module, "helper", cube.function(lambda: 33))
    assert launch()[0] == 33
    monkeypatch.setattr(module, "enumerate", lambda items: [(0, 44)], raising=False)
    assert launch()[0] == 44


class Scale:
    def __init__(self, by):
        self.by = by

    def __mul__(self, other):
        return self.by * other

    def __bool__(self):
        return self.by > 2


@dataclasses.dataclass
class Derived:
    given: int

    def __post_init__(self):
        self.scaled = self.given * SCALE


def test_what_python_itself_looks_at_may_change(monkeypatch):
    ctx, out, module = ae.Context(backend="cpu", check=False), np.zeros(5), sys.modules[__name__]
    queue, scale = collections.deque([1]), Scale(2)

    @cube.kernel
    def kernel(out, option: cube.Constexpr):
        out[0], out[1] = len(queue), scale * (cube.UNIT_POS + 3)
        out[2], out[3], out[4] = 1 if scale else 0, Derived(out[0]).scaled, option.scaled

    def launch(scaled=0):
        vars(option := Derived(0))["scaled"] = scaled
        kernel.launch(ctx, 1, 1, out, option)
        return out.tolist()

    assert launch() == [1, 6, 0, 2, 0]
    assert launch(9)[4] == 9
    queue.append(5)
    assert launch()[0] == 2
    scale.by = 4
    assert launch()[1:3] == [12, 1]
    monkeypatch.setattr(module, "SCALE", 10)
    assert launch()[3] == 20


CELL = """
import accel_emu as ae
from accel_emu import cube

@cube.kernel
def kernel(out):
    out[0] = 41
"""


def test_kernels_from_a_notebook_a_changed_file_and_a_string(tmp_path, monkeypatch):
    def launch(names):
        out = np.zeros(1)
        names["kernel"].launch(ae.Context(backend="cpu"), 1, 1, out)
        return out[0]

    # IPython registers each cell so.
    name = "<ipython-input-1-0123>"
    monkeypatch.setitem(linecache.cache, name, (len(CELL), None, CELL.splitlines(True), name))
    exec(compile(CELL, name, "exec"), names := {})
    assert launch(names) == 41

    (path := tmp_path / "edited.py").write_text(CELL)
    exec(compile(CELL, str(path), "exec"), names := {})
    path.write_text("# a new line\n" + CELL.replace("41", "42"))
    linecache.checkcache()
    assert launch(names) == 41

    exec(CELL, names := {})
    with pytest.raises(ae.KernelError, match="the source of kernel cannot be read"):
        launch(names)
