"""`accel-emu matmul`."""

import time
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from rich.filesize import decimal

import accel_emu as ae
from accel_emu.cli import files, options, ranks
from accel_emu.cli.files import FORMS, read_operand
from accel_emu.errors import lines_of_workloads
from accel_emu.layout.dtypes import NAMES, Array, DType, is_float

_SAMPLED = 64  # rows, and columns


def _built_in() -> tuple[Array, Array]:
    generator = np.random.default_rng(0)
    a, b = (generator.standard_normal(shape) for shape in ((1000, 1500), (1500, 1200)))
    return a.astype(ae.bf16), b.astype(ae.bf16)


def _read(first: str | None, second: str | None, transpose_b: bool) -> tuple[Array, Array]:
    if first is None:
        return _built_in()
    if second is None:
        raise ae.ArgumentError("give both operands, or neither for the built-in ones")
    a, b = read_operand(first), read_operand(second)
    for operand, array in ((first, a), (second, b)):
        if array.ndim != 2:
            raise ae.ArgumentError(f"{operand} has shape {array.shape}, so it is not a matrix")
    b = b.T if transpose_b else b
    if a.shape[1] != b.shape[0]:
        option = "without" if transpose_b else "with"
        hint = f"; they match {option} --transpose-b" if a.shape[1] == b.shape[1] else ""
        raise ae.ArgumentError(
            f"shapes do not match: A is {a.shape} and B{' transposed' * transpose_b} is "
            f"{b.shape}{hint}"
        )
    return a, b


def _describe(array: Array, dtype: DType) -> str:
    name = NAMES.get(array.dtype.newbyteorder("="), array.dtype.name)
    change = "rounded" if is_float(dtype) else "converted"
    note = "" if name == NAMES[dtype] else f", {change} to {NAMES[dtype]}"
    return f"{array.shape[0]} x {array.shape[1]} {name}{note}"


def _error(a: Array, b: Array, c: Array) -> str:
    """Against the float64 product of the operands as they were given."""
    generator, is_large = np.random.default_rng(0), c.size * a.shape[1] > 2**27
    rows, columns = (
        np.sort(generator.choice(size, min(size, _SAMPLED), replace=False))
        if is_large
        else np.arange(size)
        for size in c.shape
    )
    with np.errstate(all="ignore"):
        exact = a[rows].astype(np.float64) @ b[:, columns].astype(np.float64)
        computed = c[np.ix_(rows, columns)]
        finite = np.isfinite(exact)
        error = np.abs(computed - exact)[finite].max(initial=0)
        relative = error / (np.abs(exact[finite]).max(initial=0) or 1)
    cells = f"{len(rows)} x {len(columns)} sampled cells" if is_large else "all cells"
    skipped = "" if finite.all() else f", less {(~finite).sum()} that are not finite"
    return f"{error:.2g} at most, {relative:.2g} of the largest value (float64, {cells}{skipped})"


def _estimate(chips: int, a: Array, b: Array) -> str:
    with lines_of_workloads():
        profile = ae.workloads.profile_matmul(ae.Context(chips, backend="timing"), a, b)
    return f"From HBM to HBM\n{profile}"


def matmul(
    a: Annotated[str | None, typer.Argument(metavar="A", help=FORMS + ".")] = None,
    b: Annotated[str | None, typer.Argument(metavar="B", help="As A.")] = None,
    chips: Annotated[int, typer.Option(help="How many virtual chips share the work.")] = 4,
    transpose_b: Annotated[
        bool, typer.Option("--transpose-b", help="Multiply by the transpose of B.")
    ] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Save the product as a .npy file.")
    ] = None,
    backend: options.Backend = "auto",
    profile: options.Profile = False,
    mpi: options.Mpi = False,
) -> None:
    """Multiply two matrices on a ring of virtual chips. With no operands, use built-in ones."""
    ctx = ae.Context(chips, backend=backend, comm=(comm := ranks.world(mpi)))
    if not ctx.backend.has_values:
        if output or not profile:
            raise ae.ArgumentError("--backend timing makes no product; use --profile, and no -o")
        typer.echo(_estimate(chips, *_read(a, b, transpose_b)))
        return
    if output := None if comm and comm.rank else output:
        files.check_writable(output)
    left, right = _read(a, b, transpose_b)
    dtype = ae.workloads.operand_dtype(left, right)
    started = time.perf_counter()
    product = ae.workloads.matmul(ctx, left, right)
    seconds = time.perf_counter() - started
    if comm and comm.rank:
        return
    if output:
        files.save(output, product)
    lines = {
        "back end": f"{ctx.backend.name} ({ctx.backend.reason})",
        "chips": f"{chips}, on {comm.size} ranks" if comm else str(chips),
        "A": _describe(left, dtype),
        "B": _describe(right, dtype),
        "C": _describe(product, product.dtype) + (f", saved to {output}" if output else ""),
        "time": f"{seconds:.3f} s, compiling included",
        "error": _error(left, right, product),
        "bytes moved": "written on each route, over all chips",
    }
    lines |= {f"  {route}": decimal(nbytes) for route, nbytes in ctx.trace.bytes_moved.items()}
    for label, text in lines.items():
        typer.echo(f"{label:<15}{text}")
    if profile:
        typer.echo(f"\n{_estimate(chips, left, right)}")
