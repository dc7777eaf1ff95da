"""`Shared`: a cube's shared memory, at real addresses."""

from dataclasses import dataclass
from typing import Any, Self

from accel_emu.cube import types
from accel_emu.cube.barriers import Barrier, Barriers
from accel_emu.cube.slices import Slice
from accel_emu.cube.tracer import current
from accel_emu.cube.values import check_vector_size, known_integer
from accel_emu.errors import KernelError
from accel_emu.ir.cube_nodes import SHARED, SHARED_ALIGNMENT, Free


@dataclass(eq=False, repr=False)
class Shared(Slice):
    """Each call in the kernel's text takes its memory once, however often it runs."""

    @classmethod
    def new_aligned_slice(
        cls, dtype: Any, length: int, alignment: int, vector_size: int | None = None
    ) -> Any:
        """`length` counts vectors, if it has any. `cube.Barrier` as the type gives barriers."""
        length = known_integer(length, "the length of shared memory")
        alignment = known_integer(alignment, "an alignment", 1)
        if alignment & alignment - 1 or alignment > SHARED_ALIGNMENT:
            raise KernelError(
                f"an alignment is a power of two up to {SHARED_ALIGNMENT}, not {alignment}"
            )
        if dtype is Barrier:
            return Barriers.new(length)
        element, lanes = (
            types.as_dtype(dtype),
            0 if vector_size is None else check_vector_size(vector_size),
        )
        cells, bits = length * (lanes or 1), types.width(element)
        origin = current().shared_span(cells, bits, max(16, alignment))
        start = origin.span.start * 8 // bits
        return cls(SHARED, element, frozenset([origin]), start, cells, lanes, is_packed=bits == 4)

    @classmethod
    def new_slice(cls, dtype: Any, length: int, vector_size: int | None = None) -> Any:
        """Aligned to 16 bytes."""
        return cls.new_aligned_slice(dtype, length, 16, vector_size)

    @classmethod
    def new(cls, dtype: Any) -> Any:
        """One value, at index 0."""
        return Barrier.shared_uninit() if dtype is Barrier else cls.new_slice(dtype, 1)

    def inner_ref(self) -> Slice:
        return self.as_slice()

    def inner_mut(self) -> Self:
        return self

    def free(self) -> None:
        """Lets later allocations have its addresses. Sync the cube before they are written."""
        self.note("free")
        b, (origin, *others) = self.builder, self.origins
        if others or origin.scope is not b.statements:
            raise KernelError(
                f"{self} must be freed in the branch or the loop that made it, so that all "
                "units agree on it"
            )
        origin.freed_at = b.site
        b.emit(Free(subject=self.origins))
