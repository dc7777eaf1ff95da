"""A matrix product on a ring of chips.

Chip `p` keeps its own rows of A. The columns of B are cut into one block for each chip, and the
blocks travel round the ring, so that after `chips` steps every chip has met them all.

Axes: `P` is the chip and `R` the block of columns. `Mb`, `Mc`, `Ms` and `Mt` are a chip's passes,
clusters and slices, and the rows that a slice multiplies; likewise for `N` and `K`.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

import accel_emu as ae
from accel_emu.workloads.linear_layers import products
from accel_emu.workloads.passes import Term, committed, pair
from accel_emu.workloads.ring_tiling import RingTiling, choose

_NATIVE = (ae.bf16, ae.f8e4m3, ae.f8e5m2, ae.i8, ae.i4)


def _is_integer(array: NDArray[Any]) -> bool:
    return array.dtype.kind in "biu" or array.dtype == ae.i4


def check_real(name: str, array: NDArray[Any]) -> None:
    if array.dtype.kind == "c" or not np.can_cast(array.dtype, np.longdouble, "same_kind"):
        raise ae.ArgumentError(f"{name} holds {array.dtype}, not real numbers")


def operand_dtype(a: Any, b: Any) -> np.dtype[Any]:
    """The type in which the chips multiply these arrays: theirs if they can, else i8 or bf16."""
    a, b = ae.as_numpy(a), ae.as_numpy(b)
    for name, array in (("A", a), ("B", b)):
        check_real(name, array)
    if a.dtype == b.dtype and a.dtype in _NATIVE:
        return _NATIVE[_NATIVE.index(a.dtype)]
    if not (_is_integer(a) and _is_integer(b)):
        return ae.bf16
    for name, array in (("A", a), ("B", b)):
        if array.dtype != ae.i4 and array.size and not -128 <= array.min() <= array.max() <= 127:
            raise ae.ArgumentError(
                f"{name} holds integers from {array.min()} to {array.max()}, but the chip "
                "multiplies i8, -128 to 127; convert it to a float type to have it rounded to bf16"
            )
    return ae.i8


def matmul(ctx: ae.Context, a: Any, b: Any) -> NDArray[Any]:
    """`a @ b` on all of the context's chips, as a NumPy array of f32, or of i32 for integers.

    Floats are rounded to bf16, unless both operands have the same f8 type.
    """
    c, m, n, is_transposed = _on_chips(ctx, a, b)
    if not isinstance(c, ae.HbmTensor):
        return np.zeros((m, n), c)
    element = "Mb, Mc, Ms, Mt, R, Nb, Nc, Ns, Nt"
    if c.chip.size * c.element.size == m * n and not is_transposed:
        return c.to_host(ctx.pdma, element=f"P, {element}").numpy().reshape(m, n)
    # A chip at a time, so that the padded product is never on the host beside the result.
    product = np.empty((n, m) if is_transposed else (m, n), c.dtype)
    rest = product.T if is_transposed else product
    for chip in range(ctx.chips):
        part = c.view().chip_tile(chip).to_host(ctx.pdma, element=element).numpy()
        rows = part.reshape(math.prod(part.shape[:4]), -1)[: len(rest), :n]
        rest[: len(rows)], rest = rows, rest[len(rows) :]
    return product


def profile_matmul(ctx: ae.Context, a: Any, b: Any) -> ae.Profile:
    """The chips' part of `matmul`, with none of PCIe's. It also serves `backend="timing"`."""
    with ctx.profile(host=False) as profile:
        _on_chips(ctx, a, b)
    return profile


def _on_chips(ctx: ae.Context, a: Any, b: Any) -> tuple[Any, int, int, bool]:
    """The padded product (or an empty one's type), its own sizes, and whether it is transposed."""
    if not isinstance(ctx, ae.Context):
        raise ae.ArgumentError(f"matmul takes an ae.Context first, not a {type(ctx).__name__}")
    a, b = ae.as_numpy(a), ae.as_numpy(b)
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        raise ae.ArgumentError(
            f"matmul takes matrices of shapes (M, K) and (K, N), not {a.shape} and {b.shape}"
        )
    dtype = operand_dtype(a, b)
    (m, k), n = a.shape, b.shape[1]
    if 0 in (m, n, k):
        return _result_dtype(dtype), m, n, False
    # Columns fill whole lanes on every chip, so a narrow B pads less as the left operand.
    if n < min(m, ctx.spec.lanes * ctx.chips):
        return _multiply(ctx, b.T, a.T, dtype), n, m, True
    return _multiply(ctx, a, b, dtype), m, n, False


def _result_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return ae.i32 if dtype in (ae.i8, ae.i4) else ae.f32


def _multiply(
    ctx: ae.Context, a: NDArray[Any], b: NDArray[Any], dtype: np.dtype[Any]
) -> ae.HbmTensor:
    tiling, (a_hbm, b_hbm, c) = placed(ctx, a, b, dtype)
    round_the_ring(ctx, tiling, a_hbm, b_hbm, c)
    return c


def placed(
    ctx: ae.Context, a: NDArray[Any], b: NDArray[Any], dtype: np.dtype[Any]
) -> tuple[RingTiling, tuple[ae.HbmTensor, ...]]:
    """The operands in HBM, and room for their product."""
    (m, k), n, chips = a.shape, b.shape[1], ctx.chips
    bits = 4 if dtype == ae.i4 else 8 * dtype.itemsize
    tiling = choose(ctx.spec, -(-m // chips), -(-n // chips), k, bits, chips)
    sizes = {"Kb": tiling.k.blocks, "Kt": tiling.k.tile}
    for name, (blocks, slices, tile), clusters in zip(
        "MN", tiling[:2], tiling.clusters, strict=True
    ):
        parts = {"b": blocks, "c": clusters, "s": slices // clusters, "t": tile}
        sizes |= {name + part: size for part, size in parts.items()}
    axes = ae.axes(P=chips, R=chips, **sizes)

    # The result comes first, so that a product that is too large is refused before any upload.
    # Each slice's tile is consecutive in it, since HBM is slow to write part of a block.
    tiles = axes("Mb, R, Nb, Mc, Nc, Ms, Ns, Mt, Nt")
    c = ae.HbmTensor.new(ctx, _result_dtype(dtype), chip="P", element=tiles)
    a_hbm = _upload(ctx, a, dtype, axes("P, Mb, Mc, Ms, Mt, Kb, Kt"), "Mb, Kb, Mc, Ms, Mt, Kt")
    b_hbm = _upload(ctx, b.T, dtype, axes("P, Nb, Nc, Ns, Nt, Kb, Kt"), "Nb, Kb, Nc, Ns, Nt, Kt")
    return tiling, (a_hbm, b_hbm, c)


def round_the_ring(
    ctx: ae.Context, tiling: RingTiling, a_hbm: ae.HbmTensor, b_hbm: ae.HbmTensor, c: ae.HbmTensor
) -> None:
    for step in range(chips := ctx.chips):
        for row, column in np.ndindex(tiling.m.blocks, tiling.n.blocks):
            a_rows = a_hbm.view().tile(row, index="Mb")
            sums = _block(ctx, tiling, a_rows, b_hbm.view().tile(column, index="Nb"))
            out = c.view_mut().tile(row, index="Mb").tile(column, index="Nb")
            for chip in range(chips):
                slot = out.chip_tile(chip).tile((chip + step) % chips, index="R")
                sums.view().chip_tile(chip).to_hbm_view(ctx.tdma, slot)
        if step + 1 < chips:
            b_hbm = ctx.tdma.hbm_chip_shuffle(b_hbm, [*range(1, chips), 0])


def _upload(
    ctx: ae.Context, matrix: NDArray[Any], dtype: np.dtype[Any], host: ae.Mapping, element: str
) -> ae.HbmTensor:
    """Spreads a matrix's rows over the chips. Padding would be undefined, so zeros fill it out."""
    shape = math.prod(host.shape[:-2]), math.prod(host.shape[-2:])
    if matrix.shape != shape or matrix.dtype != dtype:
        padded = np.zeros(shape, dtype, "F" if matrix.flags.f_contiguous else "C")
        each, chips = shape[0] // ctx.chips, ctx.local_chips
        own = slice(chips.start * each, min(chips.stop * each, len(matrix)))
        with np.errstate(all="ignore"):
            padded[own, : matrix.shape[1]] = matrix[own]
        matrix = padded
    return ae.HostTensor(matrix.reshape(host.shape), host).to_hbm(
        ctx.pdma, chip="P", element=element
    )


def _block(ctx: ae.Context, tiling: RingTiling, a_rows: Any, b_columns: Any) -> ae.DmTensor:
    """Multiplies a block of A's rows by a block of B's columns, on every chip at once."""
    terms = Term("Mt", tiling.m.tile), Term("Nt", tiling.n.tile), Term("Kt", tiling.k.tile)
    ring, rings = tiling.ring, f"Ms # {max(ctx.spec.slice_counts) // tiling.ring}"
    (turns, row), (piece, cells) = (
        terms[0].split(ring // tiling.pieces),
        terms[2].split(tiling.k.tile // tiling.pieces),
    )
    grid, sums = f"{rings}, Ns # {ring}", None
    for part in range(tiling.k.blocks):
        a = a_rows.tile(part, index="Kb").to_dm(
            ctx.tdma,
            cluster="Mc, Nc",
            slice=f"{rings}, {row}, {piece}",
            element=f"{turns}, {cells}",
        )
        b = b_columns.tile(part, index="Kb").to_dm(
            ctx.tdma, cluster="Mc, Nc", slice=grid, element="Nt, Kt"
        )
        rows = ctx.main.begin(a).fetch(time=turns.text, packet=cells.text)
        rows = rows.switch(ae.SwitchConfig.Broadcast1(slice1=ring, slice0=1), slice=grid)
        new = products(ctx, rows, b, terms).commit_trim().commit(element="Mt, Nt")
        sums = new if sums is None else _added(ctx, sums, new)
        del new  # its memory serves the next block
    assert sums is not None
    return sums


def _added(ctx: ae.Context, x: ae.DmTensor, y: ae.DmTensor) -> ae.DmTensor:
    add = ae.ClipBinaryOpI32.ADD_FXP if x.dtype == ae.i32 else ae.ClipBinaryOpF32.ADD
    return committed(pair(ctx.main, x, y).vector_clip_zip(add), x.dtype, x.element)
