"""Tensor maps inside a kernel, the TMA's stores, and their groups."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from accel_emu.cube import types
from accel_emu.cube.casts import as_scalar
from accel_emu.cube.slices import Slice, Tensor
from accel_emu.cube.tracer import current
from accel_emu.cube.values import Traced, known_integer
from accel_emu.errors import HardwareRuleError, KernelError, OutOfBoundsError
from accel_emu.ir import cube_nodes
from accel_emu.ir.nodes import Operand
from accel_emu.layout.dtypes import DType, i32, i64
from accel_emu.tiles import coordinates
from accel_emu.tiles.descriptor import Descriptor

_STAGE_ALIGNMENT = 128


@dataclass(eq=False, repr=False)
class Map(Traced):
    """A tensor map argument. Only the TMA reaches its elements."""

    tensor: Tensor
    described: Descriptor  # but for its shape, which is known when the kernel runs

    def __repr__(self) -> str:
        return f"the tensor map {self.tensor}"

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    def __getattr__(self, name: str) -> Any:
        if name not in ("shape", "stride", "rank", "coordinate", "len", "buffer_len"):
            raise AttributeError(f"a tensor map has no {name} inside a kernel")
        return getattr(self.tensor, name)

    def __getitem__(self, key: Any) -> Any:
        raise KernelError(f"{self} cannot be indexed; load a box of it, or pass its tensor too")

    def downcast(self, dtype: Any) -> "Map":
        self.tensor.downcast(dtype)
        return self

    def descriptor(self) -> Descriptor:
        described, shape = self.described, [size.cast(i64) for size in self.tensor.sizes]
        walk, extent = described.walk, shape[-1] * self.dtype.itemsize
        if interleave := described.options.interleave:
            shape[-1], extent = extent // interleave, interleave
        axes = tuple(axis._replace(size=size) for axis, size in zip(walk.axes, shape, strict=False))
        walk = walk._replace(axes=axes if len(shape) > 1 else walk.axes, extent=extent)
        return described._replace(shape=tuple(shape), walk=walk)


def _check_stage(map: Map, stage: Any) -> None:
    if not isinstance(stage, Slice) or stage.space != "shared":
        raise HardwareRuleError(f"the TMA copies to and from shared memory, not {stage!r}")
    if stage.dtype != map.dtype:
        raise KernelError(
            f"{map} holds {types.name(map.dtype)}, but {stage} holds {types.name(stage.dtype)}"
        )
    for origin in stage.origins:
        if origin.alignment < _STAGE_ALIGNMENT:
            raise HardwareRuleError(
                f"the TMA needs a shared address that is a multiple of {_STAGE_ALIGNMENT}, but "
                f"{origin} is aligned to {origin.alignment} (at offset {origin.span.start}); make "
                f"it with Shared.new_aligned_slice(..., {_STAGE_ALIGNMENT})"
            )
    stage.check_aligned(_STAGE_ALIGNMENT, "the TMA")
    walk = map.described.walk
    if walk.swizzle.bits:
        stage.note("swizzled by the TMA")
    cells = walk.staged_bytes // walk.item
    map.builder.refuse_where(
        as_scalar(stage.cells) < cells,
        lambda room: OutOfBoundsError(
            f"a box of {map} takes {cells} elements, but its part of {stage} has {room}",
            index=cells,
            length=room,
        ),
        stage.cells,
    )


def _coordinate(value: Any) -> Any:
    number = as_scalar(value).as_index().cast(i64)
    current().refuse_where(
        (number < -(2**31)) | (number >= 2**31),
        lambda n: OutOfBoundsError(f"a coordinate must fit 32 bits with a sign, but one is {n}"),
        number,
    )
    return number


def copy_box(
    map: Any, stage: Any, coords: Sequence[Any], offsets: Sequence[Any], barrier: Operand | None
) -> None:
    """A load, or with no barrier a store."""
    b, store = current(), barrier is None
    if not isinstance(map, Map):
        raise KernelError(f"the TMA takes a TensorMap argument, not {map!r}")
    described = map.descriptor()
    if (len(coords), len(offsets)) != (len(described.shape), len(described.corners)):
        kind = "tiled" if described.tile_size else "im2col"
        raise KernelError(
            f"{map} is {kind}, of rank {len(described.shape)}, which this copy is not for"
        )
    _check_stage(map, stage)
    stage.note("read" if store else "write")
    map.tensor.note("write" if store else "read")
    map.tensor.note("aligned")
    map.tensor.note("copy")
    coords, offsets = [_coordinate(x) for x in coords], [_coordinate(x) for x in offsets]
    column, starts = coordinates.checked_box(described, coords, offsets, store)
    (origin,), walk = map.tensor.origins, described.walk
    if (origin, store) not in b.map_uses:
        b.map_uses.append((origin, store))
        shape = len(walk.axes), walk.item, walk.rows, walk.row_bytes, described.options.tf32
        b.cube.maps.append(cube_nodes.MapShape(*shape))

    def words(values: Sequence[Any], dtype: DType) -> tuple[Operand, ...]:
        return tuple(as_scalar(each).cast(dtype).value.operand for each in values)

    box = words([column, *(each for start in starts for each in start)], i64)
    (address,), number = words([stage.as_ptr()], i32), b.map_uses.index((origin, store))
    b.emit(
        cube_nodes.BoxCopy(
            number,
            address,
            box,
            words(coords, i32),
            words(offsets, i32),
            barrier,
            subject=stage.origins | map.tensor.origins,
        )
    )


def _store(rank: int) -> Callable[..., None]:
    def store(source: Slice, destination: Any, *coords: Any) -> None:
        """Starts a TMA store, in the unit's next group. Coordinates run outermost first."""
        if len(coords) != rank:
            raise KernelError(f"this store takes {rank} coordinates, not {len(coords)}")
        copy_box(destination, source, coords, (), None)

    return store


tma_store_1d, tma_store_2d, tma_store_3d, tma_store_4d, tma_store_5d = map(_store, range(1, 6))


def tma_group_commit() -> None:
    """Makes a group of this unit's stores since its last one."""
    current().emit(cube_nodes.StoreGroup("commit"))


def tma_group_wait(max_pending: int) -> None:
    """Waits until all but this unit's newest groups have written their tensors."""
    current().emit(cube_nodes.StoreGroup("wait", known_integer(max_pending, "max_pending")))


def tma_group_wait_read(max_pending: int) -> None:
    """Waits until all but this unit's newest groups have read their stages."""
    current().emit(cube_nodes.StoreGroup("wait_read", known_integer(max_pending, "max_pending")))
