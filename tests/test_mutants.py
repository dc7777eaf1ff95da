"""Spoils one synchronisation of an example at a time.

The checker must report the mutant, or else many random schedules must all give the right result.
"""

import ast
import copy
import runpy
from pathlib import Path

import numpy as np
import pytest

import accel_emu as ae
from accel_emu.backend.cuda.backend import CudaBackend

from helpers import mostly_slow
from twin.schedules import ShuffledTwin

EXAMPLES = Path(__file__).parents[1] / "examples"
SCHEDULES = 20
# For each call, what is put in place of an argument.
WEAKENINGS = {
    "sync_cube": {}, "sync_plane": {}, "sync_async_proxy_shared": {}, "arrive": {},
    "tma_group_commit": {},
    "wait_parity": {0: ["({}) ^ 1", "0", "1"]},
    "tma_group_wait_read": {0: ["{} + 1"]},
    "init_manual": {0: ["{} + 1", "{} - 1"]},
    "shared": {0: ["{} + 1"]},
    "arrive_and_expect_tx": {0: ["{} + 1"], 1: ["({}) // 2", "({}) * 2", "0"]},
}  # fmt: skip


def numbers(shape, dtype):
    return np.random.default_rng(sum(shape)).integers(1, 7, shape).astype(dtype)


def matmul(names, ctx):
    a, b = numbers((64, 200), ae.f16), numbers((200, 64), ae.f16)
    return names["matmul"](ctx, a, b, 2), a.astype("f4") @ b.astype("f4")


def convolution(names, ctx):
    operands = numbers((1, 9, 9, 16), ae.f16), numbers((2, 3, 16, 16), ae.f16)
    return names["convolve"](ctx, *operands), names["convolve_directly"](*operands)


X = np.arange(64 * 32, dtype="f4").reshape(64, 32)
RUNS = {
    "atomic_reduction": lambda names, ctx: (names["reduce_sum"](ctx, X.astype("i4")), X.sum()),
    "swizzled_transpose": lambda names, ctx: (names["transpose"](ctx, X), X.T),
    "tma_matmul": matmul,
    "im2col_kernel": convolution,
}


def blocks(tree):
    return [node.body for node in ast.walk(tree) if isinstance(getattr(node, "body", None), list)]


def names(statement, role):
    return {
        x.id
        for x in ast.walk(statement)
        if isinstance(getattr(x, "ctx", None), role) and hasattr(x, "id")
    }


def mutants(example):
    """Each one's name and text."""
    tree = ast.parse((EXAMPLES / f"{example}.py").read_text())
    for number, block in enumerate(blocks(tree)):
        for at, statement in enumerate(block):
            call = getattr(statement, "value", None)
            if (name := getattr(getattr(call, "func", None), "attr", None)) not in WEAKENINGS:
                continue
            before, after, changes = block[:at], block[at + 1 :], {}
            if isinstance(statement, ast.Expr):
                changes["removed"] = [*before, ast.Pass(), *after]
                if before and not names(before[-1], ast.Store) & names(statement, ast.Load):
                    changes["earlier"] = [*before[:-1], statement, before[-1], *after]
                if after:
                    changes["later"] = [*before, after[0], statement, *after[1:]]
            if name == "sync_cube":
                changes["of a plane"] = [*before, ast.parse("cube.sync_plane()").body[0], *after]
            for index, forms in WEAKENINGS[name].items():
                for form in (x for x in forms if x != ast.unparse(call.args[index])):
                    changed = copy.deepcopy(statement)
                    text = form.format(ast.unparse(call.args[index]))
                    changed.value.args[index] = ast.parse(text).body[0].value
                    changes[f"with {text}"] = [*before, changed, *after]
            for change, statements in changes.items():
                blocks(mutant := copy.deepcopy(tree))[number][:] = statements
                yield f"{example}:{statement.lineno} {name} {change}", ast.unparse(mutant)


MUTANTS = {name: text for example in RUNS for name, text in mutants(example)}


def loaded(name, tmp_path):
    (path := tmp_path / "mutant.py").write_text(MUTANTS[name])
    module = runpy.run_path(str(path))
    return lambda ctx: np.array_equal(*RUNS[name.partition(":")[0]](module, ctx))


def is_always_right(run):
    twin = ShuffledTwin()
    ctx = ae.Context(backend=CudaBackend(twin, "the oracle"), check=False)
    try:
        return all(run(ctx) and not twin.reseed(seed + 1) for seed in range(SCHEDULES))
    except ae.EmulatorError:
        return False


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setenv("ACCEL_EMU_DEADLOCK_SECONDS", "1")


@pytest.mark.parametrize("name", mostly_slow(MUTANTS, 14))
def test_a_mutant_is_reported_or_harmless(name, tmp_path, record_property):
    run = loaded(name, tmp_path)
    try:
        is_right = run(ae.Context(backend="cpu"))
    except (ae.RaceError, ae.DeadlockError, ae.HardwareRuleError, ae.UndefinedValueError) as error:
        record_property("verdict", type(error).__name__)
        assert error.site.file == str(tmp_path / "mutant.py")
    else:
        record_property("verdict", "harmless")
        assert is_right and is_always_right(run)


@pytest.mark.parametrize(
    "fault",
    mostly_slow(
        [
            ("atomic_reduction", "sync_cube of a plane"),
            ("swizzled_transpose", "tma_group_wait_read with 0 + 1"),
            ("swizzled_transpose", "wait_parity removed"),
            ("tma_matmul", "init_manual with CONSUMERS - 1"),
            ("tma_matmul", "sync_plane removed"),
            ("im2col_kernel", "arrive_and_expect_tx with (2 * (COLUMN + WEIGHTS)) // 2"),
        ],
        3,
    ),
)
def test_the_oracle_sees_real_faults(fault, tmp_path):
    example, change = fault
    name = next(each for each in MUTANTS if each.startswith(example) and each.endswith(change))
    assert not is_always_right(loaded(name, tmp_path))


def test_the_docs_give_the_count():
    assert f"{len(MUTANTS)} mutants" in (EXAMPLES.parent / "docs" / "checker.md").read_text()
