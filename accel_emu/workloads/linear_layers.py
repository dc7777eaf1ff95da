"""Products of matrices that are already in HBM, on every chip at once."""

import math
from dataclasses import replace
from typing import Any

import accel_emu as ae
from accel_emu.workloads.passes import ONE, Term, block
from accel_emu.workloads.tiling import choose


def _grid(spec: ae.ChipSpec, rows: Term, others: str, slices: int) -> dict[str, str]:
    """The slices as a grid, whose rows go on into the next cluster."""
    inner = -(-rows.size // spec.clusters)
    padded = f"{rows} # {inner * spec.clusters}"
    return {"cluster": f"{padded} / {inner}", "slice": f"[{padded} % {inner}, {others}] # {slices}"}


def _packets(spec: ae.ChipSpec, dtype: Any, depth: Term) -> tuple[str, str]:
    """The depth as steps of time, and a packet of up to two flits."""
    flit = spec.flit_bytes * 8 // (4 if dtype == ae.i4 else 8 * dtype.itemsize)
    cells = math.gcd(depth.size, 2 * flit)
    return f"{depth} / {cells}", f"{depth} % {cells} # {max(cells, flit)}"


def products(ctx: ae.Context, x: ae.Stream, w: Any, terms: tuple[Term, Term, Term]) -> ae.Stream:
    """`x @ w.T` in each slice. The terms are the rows, the columns and the depth."""
    (rows, columns, depth), lanes = terms, ctx.spec.lanes
    steps, packet = _packets(ctx.spec, w.dtype, depth)
    weights = (
        ctx.sub.begin(w)
        .fetch(time=f"{columns} % {lanes}, {columns} / {lanes}, {steps}", packet=packet)
        .collect()
        .to_trf(lane=f"{columns} % {lanes}")
    )
    return (
        x.collect()
        .contract_outer(weights, time=f"{rows}, {steps}, {columns} / {lanes}", packet=packet)
        .contract_packet(packet="1")
        .contract_time(time=f"{rows}, {columns} / {lanes}")
        .contract_lane(ae.LaneMode.INTERLEAVED)
    )


def _contract(
    ctx: ae.Context, x: Any, w: Any, terms: tuple[Term, Term, Term], earlier: ae.DmTensor | None
) -> ae.DmTensor:
    """`earlier + x @ w.T` in each slice."""
    (rows, columns, _), (steps, packet) = terms, _packets(ctx.spec, x.dtype, terms[2])
    sums = products(ctx, ctx.main.begin(x).fetch(time=f"{rows}, {steps}", packet=packet), w, terms)
    if earlier is not None:
        carried = ctx.sub.begin(earlier).fetch(time=rows.text, packet=columns.text).collect()
        tagged = sums.vector_init().vector_intra_slice_tag(ae.TagMode.ZERO)
        sums = tagged.vector_clip(ae.ClipBinaryOpF32.ADD, carried.to_vrf()).vector_final()
    return sums.commit_trim(packet=sums.packet).commit(element=f"{rows}, {columns}")


def linear(
    ctx: ae.Context, x: Any, w: Any, rows: Term, columns: Term, depth: Term, batch: Term = ONE
) -> ae.HbmTensor:
    """`x @ w.T` of bf16, as f32 with the element `batch, rows, columns`.

    `depth` is innermost in both, and is a multiple of 8.
    """
    spec, slices = ctx.spec, max(ctx.spec.slice_counts)
    each = replace(spec, slice_counts=(1 << (slices // batch.size).bit_length() - 1,))
    bits = 32 if depth.size % 16 else 16  # half a flit is padded to a whole one in the TRF
    m, n, k = choose(each, rows.size, columns.size, depth.size, bits)
    scope = {axis.name: axis.size for axis in (*x.element.scope, *w.element.scope)}
    element = ae.axes(**scope)(f"{batch}, {rows}, {columns}")
    out = ae.HbmTensor.new(ctx, ae.f32, chip=x.chip, element=element)
    for top, some_rows in rows.blocks(m.slices * m.tile):
        for left, some_columns in columns.blocks(n.slices * n.tile):
            (down, in_rows), (across, in_columns) = (
                some_rows.split(m.tile),
                some_columns.split(n.tile),
            )
            texts = _grid(spec, down, f"{batch}, {across}", slices)
            where = {level: ae.axes(**scope)(text) for level, text in texts.items()}
            sides = (
                (block(x.view(), rows, top, some_rows), in_rows),
                (block(w.view(), columns, left, some_columns), in_columns),
            )
            sums = None
            for start, part in depth.blocks(k.tile):
                one, other = (
                    block(view, depth, start, part).to_dm(
                        ctx.tdma, **where, element=f"{inner}, {part}"
                    )
                    for view, inner in sides
                )
                sums = _contract(ctx, one, other, (in_rows, in_columns, part), sums)
            target = block(block(out.view_mut(), rows, top, some_rows), columns, left, some_columns)
            assert sums is not None
            sums.to_hbm_view(ctx.tdma, target)
    return out
