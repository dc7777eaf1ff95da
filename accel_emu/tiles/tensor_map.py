"""`TensorMap`: boxes of a tensor, exactly as Hopper's TMA would stage them in shared memory."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from accel_emu.backend.base import Backend, BoxCommand, BoxMove, Repeats
from accel_emu.errors import ArgumentError, HardwareRuleError
from accel_emu.ir.reductions import REDUCTIONS, round_to_tf32
from accel_emu.layout.dtypes import NAMES, Array, DType
from accel_emu.layout.swizzle import SwizzleMode
from accel_emu.machine.arrays import as_numpy
from accel_emu.machine.shape import HBM
from accel_emu.tiles import coordinates, descriptor, mover, operands
from accel_emu.tiles.descriptor import Descriptor, Options, TensorMapInterleave
from accel_emu.tiles.mover import Boxes
from accel_emu.tiles.strided import Stored, Strided

_MOST_REMEMBERED = 256  # coordinates in a call whose table is kept for the next one


def _base_address(source: Strided) -> int:
    if source.ref:
        return source.ref.start % source.ref.shape.pitch * source.dtype.itemsize
    whole = source.owner
    while isinstance(getattr(whole, "base", None), np.ndarray):
        whole = whole.base
    # NumPy aligns to 16 bytes at best, where a GPU's allocator aligns to 256.
    is_numpys = isinstance(whole, np.ndarray) and whole.flags.owndata
    return source.pointer - (whole.ctypes.data if is_numpys else 0)


def _describe(source: Any, least_rank: int, *arguments: Any) -> tuple[Strided, Options, Any]:
    tensor = operands.in_place(source, "a tensor map's source")
    if tensor.ref and tensor.ref.shape.memory is not HBM:
        raise ArgumentError(f"a tensor map describes HBM or an array, not {source!r}")
    options = descriptor.read_options(tensor.dtype, len(tensor.shape), *arguments)
    layout = tensor.dtype, tensor.shape, tensor.strides, _base_address(tensor)
    return tensor, options, descriptor.check_tensor(*layout, options, least_rank)


class TensorMap:
    """A TMA descriptor. Make one with `tiled` or `im2col`. Dimensions run outermost first.

    The source is an HBM tensor or view, shaped by its element terms, or an array. It is not copied.
    """

    def __init__(self, tensor: Strided, described: Descriptor) -> None:
        if not isinstance(described, Descriptor):
            raise ArgumentError("make a TensorMap with TensorMap.tiled or TensorMap.im2col")
        self._tensor, self._descriptor = tensor, described
        walk, function = described.walk, round_to_tf32 if described.options.tf32 else None
        self._load = mover.prepare(tensor.backend, walk, False, described.fill, function)
        self._stores: dict[str | None, tuple[BoxMove, BoxCommand]] = {}
        self._runs = list(mover.runs(tensor.held)) if isinstance(tensor, Stored) else []
        self._live_chips = int(tensor.live.sum()) if isinstance(tensor, Stored) else 0
        self._chips = tensor.live.shape if isinstance(tensor, Stored) else ()
        self.dtype: DType = tensor.dtype
        self.staged_size: int = walk.staged_bytes // walk.item  # elements that a box occupies
        self._has_gaps = walk.has_gaps or self._live_chips < sum(self._chips)
        self._remembered = lru_cache(1024)(partial(_boxes_from_keys, tensor.backend, described))

    @classmethod
    def tiled(
        cls,
        source: Any,
        tile_size: Sequence[int],
        *,
        swizzle: SwizzleMode = SwizzleMode.NONE,
        elem_stride: Sequence[int] | None = None,
        interleave: TensorMapInterleave = TensorMapInterleave.NONE,
        nan_fill: bool = False,
        tf32: bool = False,
    ) -> "TensorMap":
        """Rectangular boxes of a tensor of rank 1 to 5."""
        arguments = swizzle, elem_stride, interleave, nan_fill, tf32
        tensor, options, shape = _describe(source, 1, *arguments)
        return cls(
            tensor, descriptor.tiled(tensor.dtype, shape, tensor.strides, options, tile_size)
        )

    @classmethod
    def im2col(
        cls,
        source: Any,
        lower_corner: Sequence[int],
        upper_corner: Sequence[int],
        channels_per_pixel: int,
        pixels_per_column: int,
        *,
        swizzle: SwizzleMode = SwizzleMode.NONE,
        elem_stride: Sequence[int] | None = None,
        interleave: TensorMapInterleave = TensorMapInterleave.NONE,
        nan_fill: bool = False,
        tf32: bool = False,
    ) -> "TensorMap":
        """Columns of pixels of an NWC, NHWC or NDHWC tensor."""
        arguments = swizzle, elem_stride, interleave, nan_fill, tf32
        tensor, options, shape = _describe(source, 3, *arguments)
        column = (lower_corner, upper_corner), channels_per_pixel, pixels_per_column
        return cls(tensor, descriptor.im2col(tensor.dtype, shape, tensor.strides, options, *column))

    def _boxes(self, coords: Any, offsets: Any, store: bool) -> Boxes:
        array = as_numpy(coords)
        if array.dtype.kind not in "iu":
            array = coordinates.integers(coords, "coords")
        if array.size > _MOST_REMEMBERED:
            return _make_boxes(self._tensor.backend, self._descriptor, array, offsets, store)
        shifts = None if offsets is None else _as_key(coordinates.integers(offsets, "offsets"))
        return self._remembered(_as_key(array), shifts, store)

    def _run(
        self, prepared: tuple[BoxMove, BoxCommand], boxes: Boxes, staged: Strided, name: str
    ) -> None:
        tensor = self._tensor
        if not isinstance(tensor, Stored):
            mover.launch(prepared, boxes, tensor, staged)
            return
        pitch, stride = tensor.pitch, staged.strides[0]
        parts = [
            (Repeats(n, pitch, stride), (chip * pitch, chip * stride)) for chip, n in self._runs
        ]
        mover.run(prepared, boxes, tensor, staged, parts)
        if name == "load":
            tensor.share(staged, "a tensor map's load")
        chips = self._live_chips
        mover.record(name, prepared[0], chips * boxes.count, chips, tensor.ref)

    def load(self, coords: Any, offsets: Any = None, *, out: Any = None) -> Any:
        """The boxes that start at `coords`, which is [box, rank], as [box, staged element].

        A map of an HBM tensor gives [chip, box, staged element]. `offsets` is [box, spatial
        dimension], for an im2col map. Gaps in a stage are zero, or keep what `out` held.
        """
        tensor, boxes = self._tensor, self._boxes(coords, offsets, False)
        shape = (*self._chips, boxes.count, self.staged_size)
        if out is None:
            staged, out = operands.result(tensor.backend, self.dtype, shape, self._has_gaps)
        else:
            staged = operands.output(out, tensor, shape)
        self._run(self._load, boxes, staged, "load")
        return out

    def _store(self, reduce: str | None) -> tuple[BoxMove, BoxCommand]:
        if reduce is not None and (not isinstance(reduce, str) or reduce not in REDUCTIONS):
            raise ArgumentError(f"reduce must be one of {', '.join(REDUCTIONS)}, not {reduce!r}")
        if prepared := self._stores.get(reduce):
            return prepared
        self._tensor.check_writable("the tensor of this store")
        functions = REDUCTIONS[reduce] if reduce else {}
        if reduce and self.dtype not in functions:
            known = ", ".join(NAMES[each] for each in functions)
            raise HardwareRuleError(
                f"the TMA has reduce={reduce!r} for {known}, not for {NAMES[self.dtype]}"
            )
        backend, walk = self._tensor.backend, self._descriptor.walk
        self._stores[reduce] = mover.prepare(backend, walk, True, 0, functions.get(self.dtype))
        return self._stores[reduce]

    def store(self, coords: Any, boxes: Any, *, reduce: str | None = None) -> None:
        """Writes boxes, staged as `load` gives them. What lies outside the tensor is dropped.

        `reduce` is "add", "min", "max", "inc", "dec", "and", "or" or "xor". Boxes that overlap
        take effect one after another, in order.
        """
        prepared, table = self._store(reduce), self._boxes(coords, None, True)
        shape = (*self._chips, table.count, self.staged_size)
        staged = operands.values_for(self._tensor, boxes, "boxes")
        if staged.shape != shape or not staged.footprint.is_dense:
            if not table.count and 0 in staged.shape:
                return
            if staged.shape[-2:] != shape[-2:]:
                raise ArgumentError(f"boxes must have shape {shape}, not {staged.shape}")
            staged = operands.broadcast(operands.as_dense(staged), shape, "boxes")
        self._run(prepared, table, staged, "store")

    def __repr__(self) -> str:
        described = self._descriptor
        kind = f"tiled {described.tile_size}" if described.tile_size else "im2col"
        tensor = f"{NAMES[self.dtype]} {self._tensor.shape}"
        return f"TensorMap({kind} of {tensor}, {described.options.swizzle})"


_Key = tuple[bytes, DType, tuple[int, ...]]


def _as_key(array: Array) -> _Key:
    return array.tobytes(), array.dtype, array.shape


def _make_boxes(
    backend: Backend, described: Descriptor, coords: Any, offsets: Any, store: bool
) -> Boxes:
    coords, offsets = coordinates.read(described, coords, offsets, ["box"])
    staged = np.arange(len(coords)) * described.walk.staged_bytes
    return coordinates.boxes(backend, described, coords, offsets, staged, store)


def _boxes_from_keys(
    backend: Backend, described: Descriptor, coords: _Key, offsets: _Key | None, store: bool
) -> Boxes:
    starts, shifts = (key and np.frombuffer(*key[:2]).reshape(key[2]) for key in (coords, offsets))
    return _make_boxes(backend, described, starts, shifts, store)
