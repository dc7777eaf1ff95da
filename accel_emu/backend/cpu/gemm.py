"""Matrix products through NumPy's BLAS.

BLAS's own threads spin after each call and would slow the moves that follow. So BLAS is held to
one thread, and this package's workers each take a part of the product.
"""

import os
import threading
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from accel_emu.backend.cpu import workers
from accel_emu.layout.dtypes import Array

_PRODUCTS_PER_THREAD = 1 << 22

_lock = threading.Lock()  # the thread limit is process-wide
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def multiply(out: Array, left: Array, right: Array) -> None:
    """`out[b] = left[b] @ right[b].T`."""
    batch, m, n = out.shape
    threads = max(1, min(workers.available(), out.size * left.shape[2] // _PRODUCTS_PER_THREAD))
    sizes = (batch, m, n)
    # BLAS sums a small matrix in another order, so no part may be one unless the whole is.
    may_cut = m * n * left.shape[2] >= threads * _PRODUCTS_PER_THREAD and max(m, n) >= 8 * threads
    axis = 1 + (n > m) if may_cut and batch % threads else 0

    def part(number: int) -> None:
        where = [slice(None)] * 3
        where[axis] = slice(sizes[axis] * number // threads, sizes[axis] * (number + 1) // threads)
        b, rows, columns = where
        with np.errstate(all="ignore"):  # padding holds anything
            np.matmul(left[b, rows], right[b, columns].swapaxes(1, 2), out=out[b, rows, columns])

    with _lock, _blas().limit(limits=1):
        workers.run(part, threads, min(threads, sizes[axis]))
