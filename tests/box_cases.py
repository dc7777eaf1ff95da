"""Random TMA copies, described as plain data, and how the library runs one."""

import hashlib
import math
from typing import NamedTuple

import numpy as np

import accel_emu as ae

INTEGERS = ["u32", "i32", "u64", "i64"]
REDUCED = {
    "add": ["u32", "i32", "u64", "f32", "f16", "bf16"],
    "min": [*INTEGERS, "f16", "bf16"],
    "max": [*INTEGERS, "f16", "bf16"],
    "inc": ["u32"],
    "dec": ["u32"],
    "and": INTEGERS,
    "or": INTEGERS,
    "xor": INTEGERS,
}
FLOATS = ["f16", "bf16", "f32", "f64"]


class Case(NamedTuple):
    """Lists run outermost first. With an interleave, the last dimension counts slices."""

    dtype: str
    shape: list
    strides: list  # in bytes
    elem_stride: list
    coords: list  # one list for each box
    operation: str = "load"  # or "store", or a reduction
    tile_size: list = ()
    lower: list = ()
    upper: list = ()
    channels: int = 0
    pixels: int = 0
    offsets: list = ()
    swizzle: int = 0  # the span in bytes
    interleave: int = 0
    nan_fill: bool = False
    tf32: bool = False

    @property
    def item(self):
        return getattr(ae, self.dtype).itemsize

    def noise(self, label, nbytes):
        """Bytes that depend on the case alone, so that a fixture need not hold them."""
        seed = f"{label} {self.dtype} {list(self.shape)}".encode()
        return np.frombuffer(hashlib.shake_128(seed).digest(nbytes), np.uint8).copy()

    def memory(self):
        """The tensor's bytes, with some to spare after them."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))
        return self.noise("global", last - last % 32 + 96)


def draw(rng, kind, operation="load", most_boxes=3):
    """A valid case. `rng` is a `random.Random`, which Hypothesis may control."""
    loading = operation == "load"
    dtype = rng.choice(REDUCED.get(operation, ["u8", "u16", "i32", "u64", "f32", *FLOATS]))
    item = getattr(ae, dtype).itemsize
    rank = rng.randint(1 if kind == "tiled" else 3, 5)
    interleave = rng.choice([0, 0, 0, 16, 32]) if rank > 2 else 0
    swizzle = 32 if interleave == 32 else rng.choice([0, 32, 64, 128])
    group = 1 if interleave else 16 // item  # of the last dimension, in a 16-byte chunk
    width = rng.randint(1, 5) if interleave else group * rng.randint(1, (swizzle or 160) // 16)

    shape = [rng.randint(1, 18 // rank + 1) for _ in range(rank - 1)]
    shape.append(rng.randint(1, 12) * group - (rng.randrange(group) if loading else 0))
    strides, unit = [interleave or item], interleave or 16
    for size in reversed(shape[1:]):
        strides.insert(0, (math.ceil(size * strides[0] / unit) + rng.choice([0, 0, 1, 3])) * unit)
    steps = [rng.choice([1, 1, 2, 3, 8]) for _ in range(rank)]
    steps[-1] = steps[-1] if interleave else 1

    def start(size, least):
        return rng.randint(least if loading else 0, size)

    boxes = range(rng.randint(1, most_boxes))
    coords = [
        [*(start(n, -2) for n in shape[:-1]), group * start(shape[-1] // group, -2)] for _ in boxes
    ]
    case = Case(
        dtype, shape, strides, steps, coords, operation, swizzle=swizzle, interleave=interleave,
        nan_fill=dtype in FLOATS and rng.choice([False, True]),
        tf32=dtype == "f32" and rng.choice([False, True]),
    )  # fmt: skip
    if kind == "tiled":
        return case._replace(tile_size=[*(rng.randint(1, 20 // rank) for _ in shape[1:]), width])

    lower, upper = [], []
    for axis in range(1 + bool(interleave), rank - 1 + bool(interleave)):
        lower.append(start(min(2, shape[axis] - 1), -2))
        upper.append(rng.randint(max(-2, lower[-1] - shape[axis] + 1), 2 if loading else 0))
        for box in coords:
            box[axis] = rng.randint(lower[-1], shape[axis] - 1 + upper[-1])
    offsets = [[rng.randint(0, 3) for _ in lower] for _ in boxes] if loading else ()
    channels = interleave // item or width
    return case._replace(
        lower=lower, upper=upper, channels=channels, pixels=rng.randint(1, 40), offsets=offsets
    )


def tensor_map(case, memory):
    """The library's map of a case, over bytes that are a NumPy or a CuPy array."""
    dtype, shape, strides = getattr(ae, case.dtype), list(case.shape), list(case.strides)
    if case.interleave:
        shape[-1], strides[-1] = shape[-1] * case.interleave // case.item, case.item
    pointer = memory if isinstance(memory, np.ndarray) else memory.data
    source = type(memory)(shape, dtype, pointer, strides=strides)
    options = {
        "swizzle": ae.SwizzleMode[f"B{case.swizzle}" if case.swizzle else "NONE"],
        "interleave": ae.TensorMapInterleave(case.interleave),
        "elem_stride": case.elem_stride,
        "nan_fill": case.nan_fill,
        "tf32": case.tf32,
    }
    if case.tile_size:
        return ae.TensorMap.tiled(source, case.tile_size, **options)
    column = case.lower, case.upper, case.channels, case.pixels
    return ae.TensorMap.im2col(source, *column, **options)


def emulate(case, to_device=np.asarray, to_host=np.asarray):
    """The bytes of the stages after a load, or of the tensor's memory after a store."""
    memory = to_device(case.memory())
    tmap = tensor_map(case, memory)
    shape = len(case.coords), tmap.staged_size
    stages = to_device(case.noise("shared", math.prod(shape) * case.item))
    boxes = stages.view(tmap.dtype).reshape(shape)
    if case.operation == "load":
        tmap.load(case.coords, case.offsets or None, out=boxes)
        return to_host(stages)
    tmap.store(case.coords, boxes, reduce=None if case.operation == "store" else case.operation)
    return to_host(memory)
