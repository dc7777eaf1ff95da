"""A real GPU, through CuPy."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from accel_emu.backend.base import Buffer
from accel_emu.backend.cubes import DriverMap
from accel_emu.backend.cuda import nvrtc, tensor_maps
from accel_emu.backend.cuda.device import THREADS, Launcher, Matrix
from accel_emu.errors import BackendError, OutOfMemoryError
from accel_emu.layout import dtypes
from accel_emu.layout.dtypes import Array, DType

_OLDEST = 75
_CUDA_TYPES = {dtypes.f32: 0, dtypes.bf16: 14}  # CUDA_R_32F and CUDA_R_16BF
_ONE, _ZERO = np.ones((), np.float32), np.zeros((), np.float32)


def _failure(error: Exception) -> BackendError:
    return BackendError(f"CuPy cannot use the GPU: {' '.join(str(error).split())}")


class CupyDevice:
    """Works on the legacy default stream of the GPU that is current when it is opened.

    So `.array` is safe to use on that stream or any blocking one, whichever is current later.
    """

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self._gpu = cupy.cuda.Device()
        self._stream = cupy.cuda.Stream.null
        self.architecture = int(self._gpu.compute_capability)
        name = cupy.cuda.runtime.getDeviceProperties(self._gpu.id)["name"].decode()
        self.description = f"{name} (sm_{self.architecture})"
        self.has_tma = self.architecture >= 90 and not os.environ.get("ACCEL_EMU_SOFTWARE_TMA")
        self.shared_bytes: int = self._gpu.attributes["MaxSharedMemoryPerBlockOptin"]

    @contextmanager
    def _current(self) -> Iterator[None]:
        try:
            with self._cupy.cuda.Device(self._gpu.id):
                # Leaving `with stream` would forget a stream that the user chose by `use()`.
                previous = self._cupy.cuda.get_current_stream()
                self._stream.use()
                try:
                    yield
                finally:
                    previous.use()
        except RuntimeError as error:
            raise _failure(error) from error

    def allocate(self, nbytes: int) -> Buffer:
        try:
            with self._current():
                memory = self._cupy.empty(nbytes + -nbytes % 16, np.uint8)
        except self._cupy.cuda.memory.OutOfMemoryError as error:
            raise OutOfMemoryError(
                f"the GPU cannot allocate {nbytes:,} bytes ({error}); use a smaller tensor, "
                'free others, or use backend="cpu"'
            ) from None
        return Buffer(memory, memory.data.ptr, nbytes)

    def upload(self, buffer: Buffer, data: Array) -> None:
        with self._current():
            buffer.memory.data.copy_from_host(data.ctypes.data, data.size)

    def download(self, buffer: Buffer) -> Array:
        with self._current():
            return np.asarray(buffer.memory[: buffer.nbytes].get())

    def read(self, address: int, into: Array) -> None:
        runtime = self._cupy.cuda.runtime
        with self._current():
            runtime.memcpy(into.ctypes.data, address, into.nbytes, runtime.memcpyDeviceToHost)

    def expose(self, buffer: Buffer, dtype: DType, shape: tuple[int, ...]) -> Any:
        return self._cupy.ndarray(shape, self.shown(dtype), buffer.memory.data)

    def holds(self, array: Any) -> bool:
        return isinstance(array, self._cupy.ndarray) and array.device.id == self._gpu.id

    def shown(self, dtype: DType) -> DType:
        return dtypes.u8 if dtype.name.startswith("float8") else dtype  # CuPy has no f8

    def dlpack(self, array: Any, **options: Any) -> Any:
        with self._current():  # CuPy makes the consumer's stream wait for the current one
            return array.__dlpack__(**options)

    def compile(self, source: str, threads: int = THREADS, shared_bytes: int = 0) -> Launcher:
        module = self._cupy.cuda.Module()
        with self._current():
            module.load(nvrtc.compile(source, self.architecture))
            function = module.get_function("run")
            if shared_bytes:
                driver = self._cupy.cuda.driver
                attribute = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                driver.funcSetAttribute(function.ptr, attribute, shared_bytes)
        gpu, stream, current = self._gpu.id, self._stream, self._cupy.cuda.runtime.getDevice

        def launch(x: int, y: int, argument: bytes) -> None:
            # CuPy passes an array of one element by value.
            by_value = np.frombuffer(argument, f"V{len(argument)}")
            try:
                with nullcontext() if current() == gpu else self._current():
                    function((x, y), (threads,), (by_value,), shared_bytes, stream)
            except RuntimeError as error:
                raise _failure(error) from error

        return launch

    def encode(self, map: DriverMap, address: int) -> bytes:
        with self._current():
            descriptor = tensor_maps.encode(map, address)
        return tensor_maps.for_architecture(descriptor, map, self.architecture)

    @contextmanager
    def stoppable(self, flag: Buffer) -> Iterator[None]:
        with self._current():
            try:
                yield
                # A blocking wait would not let Python see Ctrl-C.
                started = time.perf_counter()
                while not self._stream.done:
                    if (waited := time.perf_counter() - started) > 2e-3:
                        time.sleep(min(waited / 100, 0.01))
            except BaseException:
                aside = self._cupy.cuda.Stream(non_blocking=True)
                ones = self._cupy.cuda.alloc_pinned_memory(8)
                np.frombuffer(ones, np.uint8, 8)[:] = 0xFF
                # The copy engine writes it, so it needs no free multiprocessor.
                flag.memory.data.copy_from_host_async(ones.ptr, 8, aside)
                aside.synchronize()
                self._stream.synchronize()
                raise

    def gemm(
        self, sizes: tuple[int, int, int, int], dtype: DType, a: Matrix, b: Matrix, c: Matrix
    ) -> None:
        cublas, (batch, m, n, k) = self._cupy.cuda.cublas, sizes
        operands, sums = _CUDA_TYPES[dtype], _CUDA_TYPES[dtypes.f32]
        with self._current():
            cublas.gemmStridedBatchedEx(
                self._gpu.cublas_handle, cublas.CUBLAS_OP_T, cublas.CUBLAS_OP_N, m, n, k,
                _ONE.ctypes.data,
                a.pointer, operands, a.leading, a.batch_stride,
                b.pointer, operands, b.leading, b.batch_stride,
                _ZERO.ctypes.data,
                c.pointer, sums, c.leading, c.batch_stride,
                batch, cublas.CUBLAS_COMPUTE_32F, cublas.CUBLAS_GEMM_DEFAULT,
            )  # fmt: skip

    def synchronize(self) -> None:
        with self._current():
            self._stream.synchronize()


def open_device(local_rank: int | None = None) -> CupyDevice:
    """The current GPU or a rank's own, once it has shown that it can load a kernel and cuBLAS."""
    try:
        import cupy

        if local_rank is not None:
            cupy.cuda.Device(local_rank % cupy.cuda.runtime.getDeviceCount()).use()
        device = CupyDevice(cupy)
        if device.architecture < _OLDEST:
            raise BackendError(f"{device.description} is older than sm_{_OLDEST}")
        device.compile(nvrtc.instantiate("strided_copy", BITS=128, WIDE=0))
        device._gpu.cublas_handle  # noqa: B018
    except (ImportError, OSError, RuntimeError) as error:
        raise _failure(error) from error
    return device
