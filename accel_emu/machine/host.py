"""Tensors in host memory, and the PCIe transfers to and from HBM."""

import math
import os
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from accel_emu.backend import host_memory
from accel_emu.backend.select import select
from accel_emu.errors import ArgumentError, MappingError, UndefinedValueError, user_site
from accel_emu.layout import dtypes
from accel_emu.layout.dtypes import BITS, NAMES, Array, DType, as_dtype
from accel_emu.layout.mapping import Mapping, MappingLike, Spelling, spell
from accel_emu.layout.placement import Mode, Placement, placement
from accel_emu.machine import arrays, readback, transfers
from accel_emu.machine.checkpoints import read_safetensors
from accel_emu.machine.holes import Holes
from accel_emu.machine.machine import Engine, check_engine, integer
from accel_emu.machine.shape import Memory, Shape, derive
from accel_emu.machine.storage import Ref, Storage

if TYPE_CHECKING:
    from accel_emu.machine.hbm import HbmTensor


def _host_shape(element: MappingLike) -> Shape:
    return derive(None, Memory.HOST, spell(element))


@lru_cache(maxsize=1024)
def _strided(sizes: tuple[int, ...], strides: tuple[int, ...]) -> Placement:
    periods = (math.prod(sizes[index + 1 :]) for index in range(len(sizes)))
    return placement(map(Mode, periods, sizes, strides))


class HostTensor:
    """An array on the host, flat or shaped by its mapping's terms. It is not copied."""

    def __init__(self, array: Any, element: MappingLike) -> None:
        self._shape = _host_shape(element)
        self._holes: Holes = ()
        data, mapping = arrays.native(arrays.as_numpy(array)), self.element
        sizes = [size for size in data.shape if size != 1]
        if data.shape != (mapping.size,) and sizes != [n for n in mapping.shape if n != 1]:
            raise MappingError(
                f"`{mapping}` takes an array of shape {mapping.shape} or ({mapping.size},), "
                f"not {data.shape}"
            )
        self._array = data.reshape(mapping.shape)

    @classmethod
    def from_vec(cls, values: Any, dtype: Any = None, *, element: MappingLike) -> "HostTensor":
        """A tensor of numbers, converted to `dtype` if that is given."""
        array = arrays.as_numpy(values)
        if dtype is not None:
            array = arrays.converted(array, as_dtype(dtype))
        return cls(array, element)

    @classmethod
    def from_buf(cls, buffer: Any, dtype: Any, element: MappingLike) -> "HostTensor":
        """A tensor from its bytes as the device holds them, 4-bit values two to a byte."""
        dtype, size = as_dtype(dtype), _host_shape(element).size
        try:
            raw = np.frombuffer(buffer, np.uint8)
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"from_buf takes contiguous bytes: {error}") from None
        if 8 * raw.size != size * BITS[dtype]:
            raise MappingError(
                f"`{element}` of {NAMES[dtype]} takes {size * BITS[dtype] / 8:g} bytes, "
                f"not {raw.size}"
            )
        if BITS[dtype] == 4:
            raw = np.stack([raw & 0xF, raw >> 4], axis=-1).reshape(-1)
        return cls(raw.view(dtype), element)

    @classmethod
    def from_safetensors(
        cls, path: str | os.PathLike[str], name: str, element: MappingLike
    ) -> "HostTensor":
        """One tensor of a file, memory-mapped."""
        return cls(read_safetensors(path, name), element)

    @classmethod
    def zero(cls, dtype: Any, element: MappingLike) -> "HostTensor":
        dtype, size = as_dtype(dtype), _host_shape(element).size
        host_memory.check_fits(size * dtype.itemsize)
        return cls(np.zeros(size, dtype), element)

    @classmethod
    def rand(cls, rng: Any, dtype: Any, element: MappingLike) -> "HostTensor":
        """Floats uniform from 0 to 1, or integers over their whole range. `rng` may be a seed."""
        dtype, size = as_dtype(dtype), _host_shape(element).size
        host_memory.check_fits(size * dtype.itemsize)
        generator = np.random.default_rng(rng)
        if dtypes.is_float(dtype):
            return cls(generator.random(size).astype(dtype), element)
        bits = generator.integers(0, 1 << BITS[dtype], size, dtypes.unsigned(dtype))
        return cls(bits.view(dtype), element)

    @property
    def element(self) -> Mapping:
        return self._shape["element"]

    @property
    def dtype(self) -> DType:
        dtype: DType = self._array.dtype
        return dtype

    @property
    def defined(self) -> Array:
        """Shaped as `numpy()`: False for padding, and for cells that were undefined."""
        mask = readback.defined_mask(self._shape.size, self._shape.live, self._holes)
        return mask.reshape(self._array.shape)

    def numpy(self) -> Array:
        """The array itself, with one dimension for each term of the mapping."""
        return self._array

    def into_vec(self) -> Array:
        """The cells as a flat array."""
        return self._array.reshape(-1)

    def to_hbm(
        self,
        dma: Engine,
        *,
        chip: MappingLike | None = None,
        element: MappingLike | None = None,
    ) -> "HbmTensor":
        """Uploads a copy, on `ctx.pdma`. `chip` defaults to `1`."""
        from accel_emu.machine.hbm import HbmTensor

        check_engine(dma, None, "to_hbm from the host", ("pdma",))
        machine, levels = dma.machine, (spell(chip), spell(element))
        # Refuse a bad mapping before any bytes are sent to a GPU.
        transfers.prepare(machine.geometry, self._shape, self.dtype, "to_hbm", Memory.HBM, levels)
        # A rank sends its GPU only its own part, so the CPU holds the whole.
        holder = (
            select("cpu")
            if machine.ranks and not machine.backend.runs_host_arrays
            else machine.backend
        )
        buffer, strides = holder.from_host(self._array)
        where = _strided(self._array.shape, strides)
        storage = Storage(machine, self.dtype, self._shape, user_site(), buffer, where)
        storage.holes = self._holes if machine.check else ()
        source = Ref(storage, self._shape)
        return HbmTensor(transfers.move(source, dma, "to_hbm", Memory.HBM, *levels))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return arrays.to_dlpack(self._array, self.dtype, lambda array: array.__dlpack__(**options))

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    def __repr__(self) -> str:
        return f"HostTensor({NAMES[self.dtype]}, {self._shape})"

    def _repr_html_(self) -> str:
        return self._shape.as_html(self, self.dtype)


def to_host(
    source: Ref, dma: Engine, element: Spelling | None, allow_undefined: bool, root: int | None
) -> HostTensor | None:
    readback.check_allowed("to_host")
    machine, dtype = source.storage.machine, source.storage.dtype
    shape, plan, engines, route, nbytes, work = transfers.prepare(
        machine.geometry, source.shape, dtype, "to_host", Memory.HOST, (element,)
    )
    check_engine(dma, machine, "to_host", engines)
    if root is not None and not 0 <= (root := integer(root, "root")) < machine.rank_count:
        raise ArgumentError(f"root is a rank from 0 to {machine.rank_count - 1}, not {root}")
    found = readback.Download(source, plan, "to_host", root)
    if (holes := found.holes) and not allow_undefined:
        box, origin = min(holes, key=lambda hole: hole[0].offsets)
        cell = shape.mapping.map(box.offsets[0])
        raise UndefinedValueError(
            f"the cell at {shape.describe(box.offsets[0])} is undefined: it comes from "
            f"{origin.cause}\n  write it before it is read, or pass allow_undefined=True "
            "and look at the result's `defined` mask",
            cell=cell,
            origin=origin.site,
        )
    array = found.array(shape.size)
    machine.trace.record("to_host", dma.name, route, nbytes, user_site(), work, None, source)
    if not array.size:
        return None
    result = HostTensor.__new__(HostTensor)
    result._shape, result._holes, result._array = (
        shape,
        holes,
        array.reshape(shape["element"].shape),
    )
    return result
