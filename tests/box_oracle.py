"""The TMA, one element at a time and innermost dimension first, as the PTX ISA describes it."""

import itertools
import math
import operator

import numpy as np

import accel_emu as ae


def swizzled(address, span):
    """Within each span, 16-byte chunks trade places by the number of their 128-byte line."""
    if not span:
        return address
    chunk, line = address % span // 16, address // 128 % (span // 16)
    return address + 16 * ((chunk ^ line) - chunk)


def _tiled(case, start):
    """Each staged row, as the coordinates of its first element."""
    counts = [range(0, size, step) for size, step in zip(case.tile_size, case.elem_stride)]
    counts[1 if case.interleave else -1] = [0]
    for steps in itertools.product(*counts):
        yield [at + step for at, step in zip(start, reversed(steps))]


def _im2col(case, start, offsets):
    sizes, steps, at = case.shape[::-1], case.elem_stride[::-1], list(start)
    first = 0 if case.interleave else 1
    spatial = list(zip(itertools.count(first), case.lower[::-1], case.upper[::-1]))
    for _ in range(case.pixels):
        shifts = [0] * first + offsets
        yield [c + shift for c, shift in itertools.zip_longest(at, shifts, fillvalue=0)]
        for dimension, lower, upper in spatial:
            at[dimension] += steps[dimension]
            if at[dimension] < sizes[dimension] + upper:
                break
            at[dimension] = lower
        else:
            at[-1] += steps[-1]


def elements(case, number):
    """Each element of one box: its address in the stage, and in the tensor or None."""
    start, offsets = case.coords[number][::-1], case.offsets[number][::-1] if case.offsets else []
    rows = _tiled(case, start) if case.tile_size else _im2col(case, start, offsets)
    width = case.interleave // case.item or case.channels or case.tile_size[-1]
    pitch = case.interleave or case.swizzle or width * case.item
    for row, first in enumerate(rows):
        for column in range(width):
            at = first if case.interleave else [first[0] + column, *first[1:]]
            address = sum(map(operator.mul, at, case.strides[::-1]))
            address += column * case.item if case.interleave else 0
            inside = all(0 <= c < size for c, size in zip(at, case.shape[::-1]))
            yield (
                swizzled(row * pitch + column * case.item, case.swizzle),
                address if inside else None,
            )


def payload_bytes(case):
    return case.item * sum(1 for _ in elements(case, 0))


def stage_bytes(case):
    end = max(address for address, _ in elements(case, 0)) + case.item
    return end + -end % (case.swizzle or 1)


def to_tf32(bits):
    if math.isnan(np.uint32(bits).view("f4")):
        return bits
    kept, dropped = divmod(bits, 1 << 13)
    return kept + (dropped > 1 << 12 or (dropped == 1 << 12 and kept % 2)) << 13


def reduced(operation, dtype, old, new):
    """The bits that a store leaves, from the bits that were there and those stored."""
    words = np.dtype(f"u{dtype.itemsize}")
    if operation == "store":
        return new
    if operation in ("and", "or", "xor"):
        return getattr(operator, f"__{operation}__")(old, new)
    if operation in ("inc", "dec"):
        up, down = 0 if old >= new else old + 1, new if old == 0 or old > new else old - 1
        return up if operation == "inc" else down
    a, b = (words.type(bits).view(dtype).item() for bits in (old, new))
    if operation == "add":
        if dtype.kind in "iu":
            return (a + b) % 256**dtype.itemsize
        with np.errstate(over="ignore"):
            found = [] if math.isnan(a + b) else [(0, 0, int(dtype.type(a + b).view(words)))]
    else:
        found = [(x, math.copysign(1, x), bits) for x, bits in ((a, old), (b, new)) if x == x]
    return (max if operation == "max" else min)(found)[2] if found else np.iinfo(words).max // 2


def run(case):
    """The bytes of the stages after a load, or of the tensor's memory after a store."""
    size, dtype = stage_bytes(case), getattr(ae, case.dtype)
    memory, stages = case.memory(), case.noise("shared", size * len(case.coords))
    tensor, staged = (each.view(f"u{case.item}") for each in (memory, stages))
    fill = int.from_bytes(b"\xf7\x7f" * (case.item // 2), "little") if case.nan_fill else 0
    for number in range(len(case.coords)):
        for in_stage, address in elements(case, number):
            here = (number * size + in_stage) // case.item
            if address is None:
                staged[here] = fill if case.operation == "load" else staged[here]
                continue
            there = address // case.item
            if case.operation == "load":
                staged[here] = to_tf32(int(tensor[there])) if case.tf32 else tensor[there]
            else:
                tensor[there] = reduced(
                    case.operation, dtype, int(tensor[there]), int(staged[here])
                )
    return stages if case.operation == "load" else memory
