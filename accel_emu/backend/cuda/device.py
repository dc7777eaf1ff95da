"""The one seam through which the CUDA back end reaches a GPU."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from accel_emu.backend.base import Buffer
from accel_emu.layout.dtypes import Array, DType

THREADS = 256  # in every block; cuda_kernels/loops.cuh agrees

# Queues the kernel `run`, given its grid's x and y and the bytes of its one argument.
Launcher = Callable[[int, int, bytes], None]


class Matrix(NamedTuple):
    """A batch of column-major matrices, as BLAS describes them."""

    pointer: int
    leading: int
    batch_stride: int


class Device(Protocol):
    """All work is queued on one stream, in order. Only `download` and `synchronize` wait."""

    description: str
    architecture: int  # 90 for sm_90

    def allocate(self, nbytes: int) -> Buffer: ...

    def upload(self, buffer: Buffer, data: Array) -> None:
        """`data` is contiguous bytes, and may be changed as soon as this returns."""

    def download(self, buffer: Buffer) -> Array: ...

    def expose(self, buffer: Buffer, dtype: DType, shape: tuple[int, ...]) -> Any: ...

    def holds(self, array: Any) -> bool: ...

    def shown(self, dtype: DType) -> DType: ...

    def dlpack(self, array: Any, **options: Any) -> Any: ...

    def compile(self, source: str) -> Launcher:
        """`source` may include the files of cuda_kernels/."""

    def gemm(
        self, sizes: tuple[int, int, int, int], dtype: DType, a: Matrix, b: Matrix, c: Matrix
    ) -> None:
        """`c = transpose(a) @ b` in f32, where `sizes` are the batch and BLAS's m, n and k."""

    def synchronize(self) -> None: ...
