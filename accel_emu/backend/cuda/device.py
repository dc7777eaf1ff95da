"""The one seam through which the CUDA back end reaches a GPU."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from accel_emu.backend.base import Buffer
from accel_emu.backend.cubes import DriverMap
from accel_emu.layout.dtypes import Array, DType

THREADS = 256  # in every block but a cube; cuda_kernels/loops.cuh agrees

# Queues the kernel `run`, given its grid's x and y and the bytes of its one argument.
Launcher = Callable[[int, int, bytes], None]


class Matrix(NamedTuple):
    """A batch of column-major matrices, as BLAS describes them."""

    pointer: int
    leading: int
    batch_stride: int


class Device(Protocol):
    """Work is queued on one stream. Only `download`, `stoppable` and `synchronize` wait."""

    description: str
    architecture: int  # 90 for sm_90
    has_tma: bool  # whether cube kernels use the hardware's copies and barriers
    shared_bytes: int  # the most that a block can have

    def allocate(self, nbytes: int) -> Buffer: ...

    def upload(self, buffer: Buffer, data: Array) -> None:
        """`data` is contiguous bytes, and may be changed as soon as this returns."""

    def download(self, buffer: Buffer) -> Array: ...

    def read(self, address: int, into: Array) -> None:
        """As `download`, for any bytes of the device's."""

    def expose(self, buffer: Buffer, dtype: DType, shape: tuple[int, ...]) -> Any: ...

    def holds(self, array: Any) -> bool: ...

    def shown(self, dtype: DType) -> DType: ...

    def dlpack(self, array: Any, **options: Any) -> Any: ...

    def compile(self, source: str, threads: int = THREADS, shared_bytes: int = 0) -> Launcher:
        """`source` may include the files of cuda_kernels/."""

    def encode(self, map: DriverMap, address: int) -> bytes:
        """A TMA descriptor."""

    def stoppable(self, flag: Buffer) -> AbstractContextManager[None]:
        """Waits for the block's launches. Ctrl-C sets the flag's first word, for them to see."""

    def gemm(
        self, sizes: tuple[int, int, int, int], dtype: DType, a: Matrix, b: Matrix, c: Matrix
    ) -> None:
        """`c = transpose(a) @ b` in f32, where `sizes` are the batch and BLAS's m, n and k."""

    def synchronize(self) -> None: ...
