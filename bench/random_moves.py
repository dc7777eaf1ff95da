"""Moves of random kinds, shapes, dtypes and mappings."""

import math
from typing import Any, NamedTuple

import numpy as np

import accel_emu as ae

DTYPES = {ae.i4: 4, ae.i8: 8, ae.f8e4m3: 8, ae.bf16: 16, ae.f32: 32, ae.f64: 64}
CHIPS = 2


class Case(NamedTuple):
    name: str
    work: Any
    ctx: ae.Context


def _sizes(rng, cells):
    """Two to four sizes, which are mostly not round."""
    shares = rng.dirichlet(np.ones(rng.integers(2, 5)) * 2)
    sizes = [max(2, round(cells**share)) for share in shares]
    return [n + -n % int(rng.choice([1, 1, 2, 16])) for n in sizes]


def _layout(rng, sizes, bits):
    """The axes in any order. Some are padded, and some are cut into ragged blocks."""
    terms = []
    for name, size in sizes.items():
        block, kind = int(rng.choice([8, 32, 64])), rng.choice(["plain", "plain", "padded", "cut"])
        padded = f"{name} # {size + -size % block}"
        if kind == "plain" or size < 4 * block:
            terms.append(name)
        else:
            terms += (
                [padded] if kind == "padded" else [f"{padded} / {block}", f"{padded} % {block}"]
            )
    text = ", ".join(rng.permutation(terms))
    size = ae.axes(**sizes)(text).size
    return f"[{text}] # {size + 1}" if bits == 4 and size % 2 else text


def _values(rng, dtype, shape):
    words = np.resize(np.frombuffer(rng.bytes(1 << 16), "u1"), math.prod(shape) * dtype.itemsize)
    return (words & 15 if DTYPES[dtype] == 4 else words).view(dtype).reshape(shape)


def _between_layouts(rng, ctx, dtype, cells, kind):
    bits, sizes = DTYPES[dtype], dict(zip("ABCD", _sizes(rng, cells // CHIPS)))
    m, old, new = ae.axes(P=CHIPS, **sizes), _layout(rng, sizes, bits), _layout(rng, sizes, bits)
    plain = m(", ".join(["P", *sizes]))
    host = ae.HostTensor(_values(rng, dtype, plain.shape), plain)
    x, name = host.to_hbm(ctx.pdma, chip="P", element=old), f"{sizes}: {old} to {new}"
    if kind == "upload":
        return f"{sizes} to {old}", lambda: host.to_hbm(ctx.pdma, chip="P", element=old)
    if kind == "download":
        return f"{sizes} from {old}", lambda: x.to_host(ctx.pdma, element=plain)
    if kind == "shuffle":
        return f"{sizes}: {old}", lambda: ctx.tdma.hbm_chip_shuffle(x, [1, 0])
    if kind == "view":
        source = host.to_hbm(ctx.pdma, chip="P", element=_layout_of(rng, sizes, bits))
        target = source.to_hbm(ctx.tdma, element=_layout_of(rng, sizes, bits))
        axis = rng.choice([*sizes])
        tile = {"index": str(axis), "length": sizes[axis] - 1}
        views = source.view().tile(1, **tile), target.view_mut().tile(0, **tile)
        return f"{sizes}: {views[0].element} to {views[1].element}", lambda: views[0].to_hbm_view(
            ctx.tdma, views[1]
        )
    return name, lambda: x.to_hbm(ctx.tdma, element=new)


def _layout_of(rng, sizes, bits):
    """Whole axes, which can be tiled."""
    *outer, inner = rng.permutation([*sizes])
    return ", ".join(
        [*outer, f"{inner} # {sizes[inner] + 1}" if bits == 4 and sizes[inner] % 2 else inner]
    )


def _rows(rng, ctx, dtype, cells, kind):
    word = 64 // DTYPES[dtype]
    width = word * min(round(2 ** rng.uniform(2, 9)), max(1, cells // (512 * CHIPS * word)))
    count = max(1, min(cells // (CHIPS * 256 * width), (1 << 18) // (width * dtype.itemsize)))
    m = ae.axes(P=CHIPS, R=256 * count, S=256, K=count, E=width)
    table = ae.HostTensor(_values(rng, dtype, (CHIPS, 256 * count, width)), m("P, R, E"))
    table, name = table.to_hbm(ctx.pdma, chip="P", element="R, E"), f"{256 * count} rows of {width}"
    order = np.tile(rng.permutation(256 * count), CHIPS) * (width * DTYPES[dtype] // 8)
    index = ae.HostTensor(order.astype("i4"), m("P, S, K")).to_hbm(
        ctx.pdma, chip="P", element="S, K"
    )
    where = {"cluster": "1", "slice": "S", "element": "K, E"}
    rows = table.dma_gather_scaled(index, **where)
    return name, {
        "gather": lambda: table.dma_gather_scaled(index, **where),
        "scatter": lambda: rows.dma_scatter(index, table.view_mut()),
        "store": lambda: rows.to_hbm(ctx.tdma, element="K, S, E"),
    }[kind]


KINDS = dict.fromkeys(["move", "upload", "download", "shuffle", "view"], _between_layouts)
KINDS |= dict.fromkeys(["gather", "scatter", "store"], _rows)


def draw(seed, nbytes):
    rng, ctx = np.random.default_rng(seed), ae.Context(CHIPS)
    dtype, kind = [*DTYPES][rng.integers(len(DTYPES))], str(rng.choice(["move", "move", *KINDS]))
    name, work = KINDS[kind](rng, ctx, dtype, 8 * nbytes // DTYPES[dtype], kind)
    return Case(f"{kind} of {dtype} {name}", work, ctx)
