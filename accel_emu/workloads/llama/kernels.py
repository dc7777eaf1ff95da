"""The model's arithmetic. The hidden state stays in DM as f32, with one token `T` in each slice.

Every chip has all of the hidden state, and its own heads and columns; `weights.py` names the axes.
"""

from typing import Any

import accel_emu as ae
from accel_emu.workloads.collectives import all_reduce
from accel_emu.workloads.linear_layers import linear
from accel_emu.workloads.llama.weights import Layer, Sizes
from accel_emu.workloads.passes import (
    TIMES,
    TIMES_AGAIN,
    Term,
    block,
    chain,
    committed,
    pair,
    values,
)

_ADD, _SUM = ae.ClipBinaryOpF32.ADD, ae.IntraSliceReduceOpF32.ADD
_HIDDEN_SCORE = -1e30


class Tokens:
    """The kernels for a block of so many tokens, which attend to the cache's first positions."""

    def __init__(self, ctx: ae.Context, sizes: Sizes, count: int, visible: int) -> None:
        self.ctx, self.sizes, self.count = ctx, sizes, count
        self.slices = max(ctx.spec.slice_counts)
        self.m = ae.axes(**sizes.axes, T=count, M=sizes.group * count)
        self.visible = self.term("S").first(visible)

    def term(self, axis: str) -> Term:
        return Term(axis, self.m.sizes[axis])

    def load(self, x: Any, element: str, slices: str = "T") -> ae.DmTensor:
        levels = {
            "chip": "P",
            "cluster": "1",
            "slice": f"[{slices}] # {self.slices}",
            "element": element,
        }
        loaded: ae.DmTensor = x.to_dm(self.ctx.tdma, **{k: self.m(v) for k, v in levels.items()})
        return loaded

    def project(self, x: Any, weights: ae.HbmTensor, columns: str, depth: str) -> ae.HbmTensor:
        stored = x.to_hbm(self.ctx.tdma, element=f"T, {depth}")
        return linear(self.ctx, stored, weights, *map(self.term, ("T", columns, depth)))

    def at(self, view: Any, position: int, element: str) -> Any:
        """The tokens' own positions of a view, where `element` has `{}` for them."""
        padding = "#{!}" if isinstance(view, ae.HbmTensorViewMut) else "#"
        named = element.format(f"T {padding} {self.term('S').size}")
        return view.tile(position, index="S", length=self.count).reshape(element=self.m(named))

    def normalised(self, x: ae.DmTensor, scales: ae.HbmTensor) -> ae.DmTensor:
        main = self.ctx.main
        squares = (
            chain(main, x).vector_narrow_split().vector_stash().vector_fp_binary(TIMES, ae.Stash)
        )
        mean = squares.vector_intra_slice_reduce(_SUM, axis="H").vector_fp_div(self.sizes.hidden)
        mean = mean.vector_widen_pad().vector_clip(_ADD, self.sizes.epsilon)
        root = chain(self.ctx.sub, committed(mean, ae.f32, "1 # 2")).vector_narrow_trim()
        divisor = root.vector_fp_unary(ae.FpUnaryOp.SQRT).vector_widen_pad().vector_final().to_vrf()
        scaled = pair(main, x, self.load(scales, "H")).vector_narrow_split().vector_fp_zip(TIMES)
        return committed(scaled.vector_fp_div(divisor).vector_widen_concat(), ae.bf16, "H")

    def plus_all_chips(self, x: ae.DmTensor, share: ae.HbmTensor) -> ae.DmTensor:
        loaded = self.load(share, "H")
        total = all_reduce(self.ctx, loaded) if self.ctx.chips > 1 else loaded
        return committed(pair(self.ctx.main, x, total).vector_clip_zip(_ADD), ae.f32, "H")

    def rotated(self, qkv: Any, rotations: ae.HbmTensor, position: int) -> ae.DmTensor:
        ctx, heads = self.ctx, f"C, J = {self.sizes.group + 1}"
        table = self.at(rotations.view(), position, "{}, Half, Out, Dh")
        halves = (self.load(table.tile(half, index="Half"), "Out, Dh") for half in (0, 1))
        factors = [values(ctx.sub, each).to_vrf() for each in halves]
        x = self.load(qkv.tile(0, index="J", length=self.sizes.group + 1), f"{heads}, Half, Dh")
        stream = ctx.main.begin(x).fetch(time=f"{heads}, Out, Dh / 8, Half", packet="Dh % 8")
        stream = stream.collect().vector_init().vector_intra_slice_unzip(axis="Half")
        stream = stream.vector_narrow_split().vector_fp_binary(TIMES, *factors)
        turned = stream.vector_fp_zip(ae.FpBinaryOp.ADD_F).vector_widen_concat()
        return committed(turned, ae.bf16, f"{heads}, Out, Dh")

    def softmax(self, scores: ae.HbmTensor, mask: ae.HbmTensor) -> ae.HbmTensor:
        """Each row has a slice to itself."""
        ctx, heads, visible = self.ctx, self.term("Heads"), self.visible.text
        rows = scores.reshape(element=self.m(f"Heads, T, {visible}"))
        out = ae.HbmTensor.new(ctx, ae.bf16, chip=rows.chip, element=rows.element)
        for start, some in heads.blocks(self.slices // self.count):
            views = block(rows.view(), heads, start, some), mask
            both = pair(ctx.main, *(self.load(each, visible, f"{some}, T") for each in views))
            both = both.vector_narrow_split().vector_fp_binary(TIMES, self.sizes.head**-0.5, ())
            x = committed(
                both.vector_fp_zip(ae.FpBinaryOp.ADD_F).vector_widen_concat(), ae.f32, visible
            )
            top = self._of_each_row(
                chain(ctx.main, x).vector_narrow_split(), ae.IntraSliceReduceOpF32.MAX
            )
            total = self._of_each_row(self._powers(x, top), _SUM)
            shares = self._powers(x, top).vector_fp_div(total).vector_widen_concat()
            target = block(out.view_mut(), heads, start, some)
            committed(shares, ae.bf16, visible).to_hbm_view(ctx.tdma, target)
        return out.reshape(element=scores.element)

    def _powers(self, x: ae.DmTensor, top: ae.VrfTensor) -> ae.Stream:
        gaps = (
            chain(self.ctx.main, x).vector_narrow_split().vector_fp_binary(ae.FpBinaryOp.SUB_F, top)
        )
        return gaps.vector_fp_unary(ae.FpUnaryOp.EXP)

    def _of_each_row(self, stream: ae.Stream, op: ae.IntraSliceReduceOpF32) -> ae.VrfTensor:
        return (
            stream.vector_intra_slice_reduce(op, axis="S")
            .vector_widen_pad()
            .vector_final()
            .to_vrf()
        )

    def narrowed(self, x: Any, element: str) -> ae.DmTensor:
        stream = values(self.ctx.main, self.load(x, element)).commit_trim().commit_cast(ae.bf16)
        return stream.commit(element=element)

    def attention(
        self,
        x: ae.DmTensor,
        layer: Layer,
        rotations: ae.HbmTensor,
        mask: ae.HbmTensor,
        position: int,
    ) -> ae.HbmTensor:
        ctx, m, group, term = self.ctx, self.m, self.sizes.group, self.term
        qkv = self.project(x, layer.qkv, "QKV", "H").view().reshape(element=m("T, C, J, Half, Dh"))
        turned = self.rotated(qkv, rotations, position).view()
        part = f"J = {group + 1}"
        turned.tile(group, index=part).to_hbm_view(
            ctx.tdma, self.at(layer.keys.view_mut(), position, "C, {}, Out, Dh")
        )
        new_values = self.narrowed(qkv.tile(group + 1, index="J"), "C, Half, Dh")
        new_values.to_hbm_view(
            ctx.tdma, self.at(layer.values.view_mut(), position, "C, Half, Dh, {}")
        )
        queries = turned.tile(0, index=part, length=group)
        stored = queries.to_hbm(ctx.tdma, element=f"C, J = {group}, T, Out, Dh")
        keys, cached = (block(each.view(), term("S"), 0, self.visible) for each in layer[-2:])
        scores = linear(
            ctx,
            stored.reshape(element=m("C, M, D")),
            keys,
            term("M"),
            self.visible,
            term("D"),
            term("C"),
        )
        mixed = linear(
            ctx, self.softmax(scores, mask), cached, term("M"), term("D"), self.visible, term("C")
        )
        heads = self.narrowed(mixed.reshape(element=m("C, G, T, D")), "C, G, D")
        return self.project(heads.reshape(element="A"), layer.attention_out, "H", "A")

    def mlp(self, x: ae.DmTensor, layer: Layer) -> ae.HbmTensor:
        both = (
            self.project(x, layer.gate_and_up, "Up", "H")
            .view()
            .reshape(element=self.m("T, Half, I"))
        )
        gate = chain(self.ctx.main, self.load(both.tile(0, index="Half"), "I"))
        gate = gate.vector_narrow_split().vector_stash().vector_fp_unary(ae.FpUnaryOp.SIGMOID)
        opened = committed(
            gate.vector_fp_binary(TIMES_AGAIN, ae.Stash).vector_widen_concat(), ae.f32, "I"
        )
        product = pair(self.ctx.main, opened, self.load(both.tile(1, index="Half"), "I"))
        product = product.vector_narrow_split().vector_fp_zip(TIMES).vector_widen_concat()
        return self.project(committed(product, ae.bf16, "I"), layer.down, "H", "I")


@ae.device(replay=True)
def embed(tokens: Tokens, ids: ae.HbmTensor, table: ae.HbmTensor, first_words: ae.HbmTensor) -> Any:
    """Each chip looks up the words that it has, and zeros for the others."""
    ctx, most = tokens.ctx, tokens.term("V").size - 1
    first = values(ctx.sub, tokens.load(first_words, "1 # 2")).to_vrf()
    rows = chain(ctx.main, tokens.load(ids, "1 # 2")).vector_fxp(ae.FxpBinaryOp.SUB_FXP, first)
    rows = rows.vector_clip(ae.ClipBinaryOpI32.MAX, 0).vector_clip(ae.ClipBinaryOpI32.MIN, most)
    words = table.dma_gather_unscaled(committed(rows, ae.i32, "1 # 2"), element="H")
    return all_reduce(ctx, values(ctx.main, words).commit_trim().commit(element="H"))


@ae.device(replay=True)
def causal_mask(tokens: Tokens, positions: ae.HbmTensor, position: int) -> ae.HbmTensor:
    """What to add to each token's scores: 0 up to its own position, and far less beyond."""
    ctx, visible = tokens.ctx, tokens.visible
    own = tokens.load(tokens.at(positions.view(), position, "{}"), "1 # 2")
    others = tokens.load(block(positions.view(), tokens.term("S"), 0, visible), visible.text)
    ahead = chain(ctx.main, others).vector_fxp(
        ae.FxpBinaryOp.SUB_FXP, values(ctx.sub, own).to_vrf()
    )
    ahead = ahead.vector_fxp_to_fp(31).vector_narrow_split().vector_fp_binary(TIMES, _HIDDEN_SCORE)
    mask = ahead.vector_widen_concat().vector_clip(ae.ClipBinaryOpF32.MIN, 0.0)
    return committed(mask, ae.f32, visible.text).to_hbm(ctx.tdma, element=f"T, {visible}")


@ae.device(replay=True)
def transform(
    tokens: Tokens,
    x: ae.DmTensor,
    layer: Layer,
    rotations: ae.HbmTensor,
    mask: ae.HbmTensor,
    position: int,
) -> ae.DmTensor:
    attended = tokens.attention(
        tokens.normalised(x, layer.attention_norm), layer, rotations, mask, position
    )
    x = tokens.plus_all_chips(x, attended)
    return tokens.plus_all_chips(x, tokens.mlp(tokens.normalised(x, layer.mlp_norm), layer))


@ae.device(replay=True)
def logits(
    tokens: Tokens, x: ae.DmTensor, scales: ae.HbmTensor, table: ae.HbmTensor, token: int
) -> ae.HbmTensor:
    """Each chip's own words' logits, after one of the block's tokens."""
    stored = tokens.normalised(x, scales).to_hbm(tokens.ctx.tdma, element="T, H")
    row = stored.view().tile(token, index="T")
    return linear(
        tokens.ctx, row, table, tokens.term("T").first(1), tokens.term("V"), tokens.term("H")
    )
