"""What a move means, cell by cell. Built on `Mapping.map` and NumPy alone."""

import itertools
from collections import defaultdict

import numpy as np


def cells(mapping):
    """Each live position, with its non-zero coordinates."""
    for position in range(mapping.size):
        cell = mapping.map(position)
        if isinstance(cell, dict):
            yield position, {name: value for name, value in cell.items() if value}


def pairs(source, destination, broadcast=()):
    """Destination position -> the source positions of the same cell, less `broadcast` axes."""
    copies = defaultdict(list)
    for position, cell in cells(source):
        copies[frozenset(cell.items())].append(position)
    return {
        position: copies[frozenset((n, v) for n, v in cell.items() if n not in broadcast)]
        for position, cell in cells(destination)
    }


def expand(nests):
    """Every tuple of column values that the nests run through."""
    for nest in nests:
        for counters in itertools.product(*(range(loop.extent) for loop in nest.loops)):
            yield tuple(
                offset + sum(i * loop.strides[c] for i, loop in zip(counters, nest.loops))
                for c, offset in enumerate(nest.offsets)
            )


def bits(array):
    """An array's bit patterns, so that NaNs and signed zeros compare exactly."""
    array = np.asarray(array)
    return array.view(f"u{array.dtype.itemsize}")


def random_bits(shape, dtype, seed=0):
    """An array in which every bit pattern of the dtype is as likely."""
    top = 16 if dtype.name in ("int4", "float4_e2m1fn") else 1 << 8 * dtype.itemsize
    return np.random.default_rng(seed).integers(0, top, shape, f"u{dtype.itemsize}").view(dtype)
