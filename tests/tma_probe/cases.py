"""The probe's copies: seeded valid ones, then one for each question that the documents leave."""

import random

from box_cases import REDUCED, Case, draw
from box_oracle import stage_bytes

MOST_STAGE_BYTES = 24 << 10

_TILED = Case("f32", [12, 32], [128, 4], [1, 1], [[1, 4]], tile_size=[8, 16])
_BYTES = Case("u8", [4, 466], [512, 1], [1, 1], [[0, 448]], "store", [4, 64])
_COLUMN = Case(
    "f16", [4, 5, 7, 16], [1120, 224, 32, 2], [1] * 4, [[0, 0, 0, 0]],
    lower=[-1, -1], upper=[-1, -1], channels=16, pixels=60, offsets=[[1, 2]],
)  # fmt: skip
_SLICED = Case(
    "f16", [2, 3, 9], [432, 144, 16], [1] * 3, [[0, 1, 2]], "load", [2, 2, 8], interleave=16
)

QUESTIONS = {
    "rows narrower than the span": _TILED._replace(swizzle=128),
    "a store of narrow rows": _TILED._replace(swizzle=128, operation="store"),
    "a stride that does not divide the box": _TILED._replace(elem_stride=[3, 1]),
    "an innermost element stride": _TILED._replace(elem_stride=[1, 2]),
    "a zero stride": _TILED._replace(strides=[0, 4]),
    "overlapping rows": _TILED._replace(strides=[16, 4]),
    "a box larger than the tensor": _TILED._replace(tile_size=[32, 64], nan_fill=True),
    "tf32 of NaNs and subnormals": Case(
        "f32", [24, 256], [1024, 4], [1, 1], [[0, 0]], "load", [24, 256], tf32=True
    ),
    "a tf32 store": _TILED._replace(tf32=True, operation="store"),
    "an interleaved box of two slices": _SLICED,
    "a swizzled 16-byte interleave": _SLICED._replace(swizzle=64),
    "an im2col start off the grid": _COLUMN._replace(elem_stride=[1, 2, 2, 1]),
    "an im2col start outside the box": _COLUMN._replace(coords=[[0, 0, 6, 0]]),
    "an element stride for N": _COLUMN._replace(elem_stride=[2, 1, 1, 1]),
    "a store across a ragged end": _BYTES,
    "a reduction across a ragged end": _TILED._replace(shape=[12, 17], operation="add"),
    "a start within a chunk": _TILED._replace(coords=[[0, 1]]),
    "a negative store": _TILED._replace(coords=[[-1, 0]], operation="store"),
    **{
        f"{operation} of {dtype} NaNs and subnormals": Case(
            dtype, [24, 256], [256 * size, size], [1, 1], [[0, 0]], operation, [24, 256]
        )
        for operation, dtype, size in [("add", "f32", 4), ("add", "f16", 2), ("min", "bf16", 2)]
    },
}  # fmt: skip


def all_cases():
    cases, operations = {}, ["load"] * 16 + ["store"] * 6 + list(REDUCED)
    for seed in range(360):
        kind, operation = ("tiled", "im2col")[seed % 2], operations[seed // 2 % len(operations)]
        case = draw(random.Random(seed), kind, operation, most_boxes=1)
        if stage_bytes(case) <= MOST_STAGE_BYTES:
            cases[f"{kind} {operation} {seed}"] = case
    return cases | QUESTIONS
