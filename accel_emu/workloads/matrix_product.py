"""A matrix product on a ring of chips.

Chip `p` keeps its own rows of A. The columns of B are cut into one block for each chip, and the
blocks travel round the ring, so that after `chips` steps every chip has met them all.

Axes: `P` is the chip and `R` the block of columns. `Mb`, `Ms` and `Mt` are a chip's passes, slices
and the rows in a slice; likewise for `N` and `K`.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

import accel_emu as ae
from accel_emu.workloads.linear_layers import contract, grid
from accel_emu.workloads.passes import Term
from accel_emu.workloads.tiling import Tiling, choose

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
        return np.zeros((m, n), _result_dtype(dtype))
    # Columns fill whole lanes on every chip, so a narrow B pads less as the left operand.
    if n < min(m, ctx.spec.lanes * ctx.chips):
        return np.ascontiguousarray(_multiply(ctx, b.T, a.T, dtype).T)
    return np.ascontiguousarray(_multiply(ctx, a, b, dtype))


def _result_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return ae.i32 if dtype in (ae.i8, ae.i4) else ae.f32


def _multiply(
    ctx: ae.Context, a: NDArray[Any], b: NDArray[Any], dtype: np.dtype[Any]
) -> NDArray[Any]:
    (m, k), n, chips = a.shape, b.shape[1], ctx.chips
    bits = 4 if dtype == ae.i4 else 8 * dtype.itemsize
    tiling = choose(ctx.spec, -(-m // chips), -(-n // chips), k, bits)
    cuts = zip("MNK", (tiling.m, tiling.n, tiling.k), strict=True)
    sizes = {name + part: size for name, cut in cuts for part, size in zip("bst", cut, strict=True)}
    axes = ae.axes(P=chips, R=chips, **sizes)

    # The result comes first, so that a product that is too large is refused before any upload.
    columns = "R, Nb, Ns, Nt"
    c = ae.HbmTensor.new(
        ctx, _result_dtype(dtype), chip="P", element=axes(f"Mb, Ms, Mt, {columns}")
    )
    a_hbm = _upload(ctx, a, dtype, axes("P, Mb, Ms, Mt, Kb, Kt"), "Mb, Kb, Ms, Mt, Kt")
    b_hbm = _upload(ctx, b.T, dtype, axes("P, Nb, Ns, Nt, Kb, Kt"), "Nb, Kb, Ns, Nt, Kt")

    for step in range(chips):
        for row, column in np.ndindex(tiling.m.blocks, tiling.n.blocks):
            a_rows = a_hbm.view().tile(row, index="Mb")
            sums = _block(ctx, tiling, a_rows, b_hbm.view().tile(column, index="Nb"))
            out = c.view_mut().tile(row, index="Mb").tile(column, index="Nb")
            for chip in range(chips):
                slot = out.chip_tile(chip).tile((chip + step) % chips, index="R")
                sums.view().chip_tile(chip).to_hbm_view(ctx.tdma, slot)
        if step + 1 < chips:
            b_hbm = ctx.tdma.hbm_chip_shuffle(b_hbm, [*range(1, chips), 0])

    del a_hbm, b_hbm, a_rows, sums  # their memory serves the download
    padded = c.to_host(ctx.pdma, element=f"P, Mb, Ms, Mt, {columns}").numpy()
    return padded.reshape(chips * tiling.m.size, -1)[:m, :n]


def _upload(
    ctx: ae.Context, matrix: NDArray[Any], dtype: np.dtype[Any], host: ae.Mapping, element: str
) -> ae.HbmTensor:
    """Spreads a matrix's rows over the chips. Padding would be undefined, so zeros fill it out."""
    shape = math.prod(host.shape[:-2]), math.prod(host.shape[-2:])
    if matrix.shape != shape or matrix.dtype != dtype:
        padded = np.zeros(shape, dtype, "F" if matrix.flags.f_contiguous else "C")
        with np.errstate(all="ignore"):
            padded[: matrix.shape[0], : matrix.shape[1]] = matrix
        matrix = padded
    return ae.HostTensor(matrix.reshape(host.shape), host).to_hbm(
        ctx.pdma, chip="P", element=element
    )


def _block(ctx: ae.Context, tiling: Tiling, a_rows: Any, b_columns: Any) -> ae.DmTensor:
    """Multiplies a block of A's rows by a block of B's columns, on every chip at once."""
    where = grid(ctx.spec, Term("Ms", tiling.m.slices), "Ns", tiling.slices)
    terms = Term("Mt", tiling.m.tile), Term("Nt", tiling.n.tile), Term("Kt", tiling.k.tile)
    sums = None
    for part in range(tiling.k.blocks):
        a, b = (
            view.tile(part, index="Kb").to_dm(ctx.tdma, **where, element=f"{term}, Kt")
            for view, term in zip((a_rows, b_columns), terms, strict=False)
        )
        sums = contract(ctx, a, b, terms, sums)
    assert sums is not None
    return sums
