"""What `StridedTile` and `TensorWriter` stand on inside a kernel."""

from dataclasses import dataclass, replace
from typing import Any

from accel_emu.cube.casts import as_scalar
from accel_emu.cube.slices import Slice, Tensor
from accel_emu.cube.values import Traced, Vector
from accel_emu.errors import ArgumentError, HardwareRuleError
from accel_emu.ir import nodes
from accel_emu.ir.cuda_cube import alignment
from accel_emu.layout.dtypes import DType
from accel_emu.layout.swizzle import Swizzle
from accel_emu.tiles.strided import check_width


@dataclass(eq=False)
class Stage(Traced):
    """A tile's container."""

    scalars: Slice
    run_time_fields = ("scalars",)

    @property
    def dtype(self) -> DType:
        check_width(self.scalars.dtype, "a tile's container")
        return self.scalars.dtype

    @property
    def cells(self) -> Any:
        return self.scalars.cells

    def check_writable(self, role: str) -> None:
        self.scalars.note("write")

    def vectors(self, vector_size: int, mutable: bool) -> Slice:
        return replace(self.scalars.with_vector_size(vector_size), is_mutable=mutable)

    def gather(self, index: Any, vector_size: int) -> Any:
        return replace(self.scalars, lanes=vector_size)[index]

    def slice(self, start: Any, end: Any, vector_size: int, mutable: bool) -> Slice:
        return self.vectors(vector_size, mutable).slice(start, end)

    def check_swizzle(self, swizzle: Swizzle) -> None:
        """A tile swizzles from its container's start, and the TMA from address 0.

        They agree only at a multiple of the period. Whether the TMA touches this memory is known
        when the whole kernel has been traced.
        """
        b, stage, site = self.builder, self.scalars, self.builder.site
        b.emit(check := nodes.Block(b.name(), []))
        with b.inside(check.body):
            stage.check_aligned(swizzle.period, "a tile whose container the TMA swizzles")

        def decide() -> None:
            swizzled = [each for each in stage.origins if "swizzled by the TMA" in each.uses]
            if not swizzled:
                check.body.clear()
            for origin in swizzled:
                if origin.alignment < swizzle.period:
                    raise HardwareRuleError(
                        f"the TMA swizzles {origin} by its address, and this tile from its start; "
                        f"they agree only on a multiple of {swizzle.period}, but it is declared "
                        f"with alignment {origin.alignment}; make it with "
                        f"Shared.new_aligned_slice(..., {swizzle.period})",
                        site,
                    )

        b.at_end.append(decide)


@dataclass(eq=False)
class Matrices(Traced):
    """A writer's tensor."""

    tensor: Tensor

    def __post_init__(self) -> None:
        if self.tensor.rank() < 2:
            raise ArgumentError(
                f"a writer takes at least two dimensions, but {self.tensor} has fewer"
            )
        self.tensor.note("write")
        self.tensor.note("strides")

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.tensor.sizes

    @property
    def steps(self) -> tuple[Any, ...]:
        return self.tensor.strides

    def write_line(self, batch_offset: Any, x: Any, y: Any, value: Any) -> None:
        b, tensor, (across, along) = self.builder, self.tensor, self.steps[-2:]
        items = value.items if isinstance(value, Vector) else (value,)
        first, room = batch_offset + x * across + y * along, self.shape[-1] - y

        def one_by_one() -> None:
            for n, item in enumerate(items):
                with b.when(as_scalar(n < room).value):
                    tensor[first + n * along] = item

        with b.when(as_scalar(x < self.shape[-2]).value):
            if len(items) == 1 or tensor.is_packed:
                return one_by_one()
            group = alignment(len(items) * tensor.dtype.itemsize) // tensor.dtype.itemsize
            with b.when(
                ((room >= len(items)) & (along == 1) & ((tensor.start + first) % group == 0)).value
            ):
                replace(tensor[first : first + len(items)], lanes=len(items))[0] = value
            with b.otherwise():
                one_by_one()
