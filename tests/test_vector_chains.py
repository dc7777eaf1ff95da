"""Random chains of operations, each run again cell by cell. Some cells are undefined."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import accel_emu as ae
from accel_emu.tensor_unit.vector.operations import FpDivBinaryOp

import unit_oracle
from helpers import awkward, collected, tagged, upload, words_of
from oracle import bits

M = ae.axes(S=2, T=6, P=8, I=2)
CELLS = list(np.ndindex(2, 6, 8))
GRID = {"cluster": "1", "slice": "S # 64"}
FLOATS = [*ae.FpBinaryOp, ae.FpTernaryOp.FMA_F, ae.FpUnaryOp.SQRT]
STAGES = [
    ("logic", {ae.i32: ae.LogicBinaryOpI32, ae.f32: ae.LogicBinaryOpF32}),
    ("fxp", {ae.i32: ae.FxpBinaryOp}),
    ("fp", {ae.f32: FLOATS}),
    ("fp_div", {ae.f32: FpDivBinaryOp}),
    ("clip", {ae.i32: ae.ClipBinaryOpI32, ae.f32: ae.ClipBinaryOpF32}),
]
MODES = {1: [None], 2: list(ae.BinaryArgMode), 3: list(ae.TernaryArgMode)}


class Chain:
    """A stream, beside the value of each of its cells in each group."""

    def __init__(self, ctx, data):
        self.ctx, self.draw = ctx, data.draw
        self.dtype = self.pick(ae.i32, ae.f32)
        self.units, self.stash, self.may_stash = set(), None, True
        (first, one), (second, other) = self.tensor("T, P"), self.tensor("T, P")
        self.tags = [[0, 0, 0, 0]] * len(CELLS)
        if self.pick(False, False, True):
            stream = ctx.main.begin_interleaved(first, second, axis="I")
            stream = stream.fetch(time=self.pick("T, I", "I, T", "T % 2, I, T / 2"), packet="P")
            self.stream = stream.collect().vector_init().vector_intra_slice_unzip(axis="I")
            self.groups, self.may_stash = [one, other], False
        else:
            self.groups = [one]
            time = self.pick("T", "T % 3, T / 3", "T # 8")
            self.stream = tagged(collected(ctx.main, first, time, "P"), self.tag_mode())

    def pick(self, *options):
        return self.draw(st.sampled_from(options))

    def tensor(self, element):
        """A DM tensor whose last step of T may be unwritten, and its value at each cell."""
        values = awkward(M(f"S, {element}").shape, self.dtype, self.draw(st.integers(0, 99)))
        source = upload(self.ctx, values, M(f"S, {element}")).view()
        tensor = ae.DmTensor.new(self.ctx, self.dtype, **GRID, element=M(element))
        target, written = tensor.view_mut(), self.pick(6, 6, 5) if "T" in element else 6
        if written < 6:
            source, target = (x.tile(0, index="T", length=written) for x in (source, target))
        source.to_dm_view(self.ctx.tdma, target)
        words = np.broadcast_to(bits(values).reshape(2, -1, 8), (2, 6, 8))
        return tensor, [int(words[cell]) if cell[1] < written else None for cell in CELLS]

    def constant(self):
        value = awkward(1, self.dtype, self.draw(st.integers(0, 99)))
        value = np.nan_to_num(value, nan=np.nan, posinf=np.inf, neginf=-np.inf)
        return value.item(), [int(bits(value)[0])] * len(CELLS)

    def tag_mode(self):
        kind = self.pick("compare", "compare", "zero", "T", "P", "S")
        if kind == "zero":
            return ae.TagMode.ZERO
        if kind != "compare":
            self.tags = [[0, 0, 0, cell["STP".index(kind)] % 2] for cell in CELLS]
            return ae.TagMode.AxisToggle(kind)
        comparisons, columns = [], []
        for _ in range(4):
            test = self.pick("Less", "Greater", "Equal", "LessUnsigned", "GreaterUnsigned", "TRUE")
            value, words = self.constant()
            comparisons.append(ae.Cmp.TRUE if test == "TRUE" else getattr(ae.Cmp, test)(value))
            columns.append(
                [
                    test == "TRUE"
                    or (x if x is None else unit_oracle.compares(test, x, y, self.dtype == ae.f32))
                    for x, y in zip(self.groups[0], words)
                ]
            )
        self.tags = list(zip(*columns))
        return ae.TagMode.Comparison(comparisons)

    def guard(self, group):
        """A guard on one or two bits, and whether each cell passes it."""
        wanted = self.draw(
            st.dictionaries(st.integers(0, 3), st.booleans(), min_size=1, max_size=2)
        )
        pattern = [ae.BitReq(int(wanted.get(bit, 2))) for bit in range(4)]
        is_negated = self.pick(False, True)

        def passes(tag):
            tag = [*tag[:3], tag[3] if not group else 1]
            found = [None if tag[bit] is None else tag[bit] == one for bit, one in wanted.items()]
            return is_negated if False in found else None if None in found else not is_negated

        make = ae.TagGuard.not_matches if is_negated else ae.TagGuard.matches
        return make(pattern), [passes(tag) for tag in self.tags]

    def port(self):
        if self.stash and self.stash[:2] == (self.dtype, self.stream.packet.size):
            words, self.stash = self.stash[2], None
            return ae.Stash, words
        element = self.pick("P", "T, P")
        tensor, words = self.tensor(element)
        return collected(self.ctx.sub, tensor, "1", element).to_vrf(), words

    def operand(self, arity, group):
        """The operand, and for each of its slots which cells pass, and with what arguments."""

        def slot(make):
            parts = [make(), *(self.constant() for _ in range(arity - 2))]
            given = tuple(value for value, _ in parts)
            return given if arity == 3 else given[0], [words for _, words in parts]

        if self.pick(False, True):
            given, words = slot(self.pick(self.constant, self.port))
            return given, [([True] * len(CELLS), words)]
        branched, slots = ae.Branched, []
        for name in self.pick(["imm"], ["rf"], ["imm", "imm", "rf"]):
            (guard, passes), make = self.guard(group), self.constant if name == "imm" else self.port
            given, words = slot(make)
            branched = getattr(branched, name)(guard, given)
            slots.append((passes, words))
        return branched, slots

    def apply(self, group, op, mode, slots):
        def result(at, value):
            for passes, words in slots:
                if passes[at] is not False:
                    values = [value, *(each[at] for each in words)]
                    picks = mode.name.removeprefix("MODE") if mode else "0"
                    return passes[at] and unit_oracle.compute(op, *(values[int(n)] for n in picks))
            return value

        self.groups[group] = [result(*each) for each in enumerate(self.groups[group])]

    def operate(self, stage, op):
        arity = {ae.FpUnaryOp: 1, ae.FpTernaryOp: 3}.get(type(op), 2)
        mode, is_pair = self.pick(*MODES[arity]), len(self.groups) == 2
        if is_pair and arity == 2 and stage != "fp_div" and self.pick(False, True):
            self.stream = getattr(self.stream, f"vector_{stage}_zip_with_mode")(op, mode)
            self.apply(0, op, mode, [([True] * len(CELLS), [self.groups.pop()])])
        elif arity == 1:
            guard, passes = (None, [True] * len(CELLS)) if is_pair else self.guard(0)
            self.stream = self.stream.vector_fp_unary(
                *((op, True, False) if is_pair else [(guard, op)])
            )
            self.apply(0, op, None, [(passes, [])])
        else:
            skipped, operands = self.pick(None, 0, 1) if is_pair else None, []
            for group in range(len(self.groups)):
                given, slots = ((), []) if group == skipped else self.operand(arity, group)
                operands.append(given)
                self.apply(group, op, mode, slots)
            name = {2: "fp_binary", 3: "fp_ternary"}[arity] if stage == "fp" else stage
            method = getattr(self.stream, f"vector_{name}_with_mode")
            self.stream = method(*[op] * (stage != "fp_div"), mode, *operands)
        if self.may_stash and self.pick(False, True):
            self.stream, self.may_stash = self.stream.vector_stash(), False
            self.stash = self.dtype, self.stream.packet.size, self.groups[0]

    def retype(self, method, function, old, new):
        if self.dtype == old and self.pick(False, True):
            width = self.pick(31, 16)
            self.stream, self.dtype = getattr(self.stream, method)(width), new
            self.groups = [[x and function(x, width) for x in words] for words in self.groups]

    def run(self):
        for stage, families in STAGES:
            if stage == "fp":
                self.retype("vector_fxp_to_fp", unit_oracle.to_float, ae.i32, ae.f32)
                self.stream = self.stream.vector_narrow_split()
            if stage == "clip":
                self.stream = self.stream.vector_widen_concat()
                self.retype("vector_fp_to_fxp", unit_oracle.to_fixed, ae.f32, ae.i32)
            for _ in range(self.pick(0, 1, 1, 2)):
                self.dtype = self.pick(*families)
                self.stream = self.stream.vector_reinterpret(self.dtype)
                if (op := self.pick(*families[self.dtype])).unit not in self.units:
                    self.units.add(op.unit)
                    self.operate(stage, op)


def check(ctx, data):
    chain = Chain(ctx, data)
    chain.run()
    if len(chain.groups) == 2:
        result = chain.stream.peek("I", "S", "T", "P")
    else:
        result = chain.stream.vector_final().commit_trim().commit().peek()
    ours, expected = words_of(result.ravel()), [x for words in chain.groups for x in words]
    # Where a tag is undefined, slots that give the same value may leave a cell defined.
    known = [None not in tag for tag in chain.tags] * len(chain.groups)
    for at, (one, other, is_known) in enumerate(zip(ours, expected, known, strict=True)):
        assert one == other or not is_known, at


@settings(max_examples=200)
@given(st.data())
def test_random_chains_on_the_cpu(data):
    check(ae.Context(backend="cpu"), data)


@settings(max_examples=12)
@given(data=st.data())
def test_random_chains(backend, data):
    check(ae.Context(backend=backend), data)


@pytest.mark.parametrize("is_odd", [False, True])
def test_an_undefined_tag_spoils_what_its_guard_decides(ctx, is_odd):
    x = ae.DmTensor.new(ctx, ae.i32, **GRID, element=M("P"))
    mode = ae.TagMode.AxisToggle("P") if is_odd else ae.TagMode.Comparison([ae.Cmp.Less(0)] * 4)
    groups = [ae.TagGuard.group(group) for group in ae.GroupId]
    constants = ae.Branched.imm(groups[0], 5).imm(groups[1], 6)
    stream = tagged(collected(ctx.main, x, "1", "P"), mode)
    stream = stream.vector_logic_with_mode(
        ae.LogicBinaryOpI32.BIT_OR, ae.BinaryArgMode.MODE11, constants
    )
    assert stream.peek()[0].tolist() == ([5, 6] * 4 if is_odd else [None] * 8)
