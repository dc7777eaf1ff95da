"""The host twin: a `Device` that builds the CUDA back end's own source with the host compiler.

It runs the kernels' logic and their launch code. It proves nothing of PTX, concurrency or speed.
A misaligned access or one past the end of a buffer kills the process.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import shutil
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from accel_emu.backend.base import Buffer
from accel_emu.backend.cache import cached
from accel_emu.backend.cuda import nvrtc
from accel_emu.backend.cuda.device import THREADS

RUNTIME = Path(__file__).with_name("runtime.h")
CXX = os.environ.get("CXX", "c++")
FLAGS = [
    "-std=c++17", "-O1", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing",
    "-fsanitize=alignment,shift,signed-integer-overflow,integer-divide-by-zero,bounds",
    "-fsanitize-undefined-trap-on-error", "-w", "-Wno-psabi", "-U_FORTIFY_SOURCE",
]  # fmt: skip
LIBC = ctypes.CDLL(None)


@functools.cache
def precompiled():
    """A folder with the runtime compiled once, which halves the time of each build."""
    folder = tempfile.TemporaryDirectory()
    header = shutil.copy(RUNTIME, folder.name)
    subprocess.run([CXX, *FLAGS, "-xc++-header", header, "-o", f"{header}.gch"], check=True)
    return folder


def build(source):
    text = f"{source}\nTWIN_ENTRY\n"
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")

        def compile_it():
            headers = [f"-I{nvrtc.KERNELS}", "-include", Path(precompiled().name, RUNTIME.name)]
            command = [CXX, *FLAGS, *headers, "-shared", "-pipe", "-xc++", "-", "-o", library]
            subprocess.run(command, input=text.encode(), check=True)
            return library.read_bytes()

        key = f"twin {FLAGS} {RUNTIME.read_text()} {nvrtc.kernel_files()} {source}"
        library.write_bytes(cached(key, compile_it))
        return ctypes.CDLL(str(library))


class Twin:
    description = "host twin"
    has_tma = False
    shared_bytes = 64 << 10  # as on sm_75, so that larger kernels spill

    def __init__(self, architecture=90):
        self.architecture = architecture
        self.sources = []
        self.launches = self.waits = 0
        self._lock = threading.Lock()
        self._local = threading.local()

    def allocate(self, nbytes):
        padded = nbytes + -nbytes % 16
        usable = padded + -padded % mmap.PAGESIZE
        pages = np.frombuffer(mmap.mmap(-1, usable + mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)
        guard = ctypes.c_void_p(pages.ctypes.data + usable)
        assert LIBC.mprotect(guard, mmap.PAGESIZE, 0) == 0
        memory = pages[usable - padded : usable]
        memory[: 1 << 24] = 0xFF  # NaN in every float type
        return Buffer(memory, memory.ctypes.data, nbytes)

    def upload(self, buffer, data):
        buffer.memory[: data.size] = data

    def download(self, buffer):
        self.waits += 1
        return buffer.memory[: buffer.nbytes].copy()

    def read(self, address, into):
        ctypes.memmove(into.ctypes.data, address, into.nbytes)

    def expose(self, buffer, dtype, shape):
        return np.ndarray(shape, dtype, buffer.memory)

    def holds(self, array):
        return isinstance(array, np.ndarray)

    def shown(self, dtype):
        return dtype

    def dlpack(self, array, **options):
        return array.__dlpack__(**options)

    def compile(self, source, threads=THREADS, shared_bytes=0):
        self.sources.append(source)
        self.library = build(source)
        entry = self.library.launch
        entry.restype = ctypes.c_long
        # Blocks run from last to first, unless they may wait for each other.
        setup = threads, ctypes.c_long(shared_bytes), ".spin(" not in source

        def run(x, y, argument):
            with self._lock:
                self.launches += 1
                assert entry(x, y, *setup, argument, ctypes.c_long(len(argument))) == len(argument)

        def launch(x, y, argument):
            assert 1 <= x < 2**31 and 1 <= y < 2**16 and len(argument) <= 4096  # CUDA's limits
            if (queue := getattr(self._local, "queue", None)) is None:
                run(x, y, argument)
            else:
                queue.append(lambda: run(x, y, argument))

        return launch

    @contextlib.contextmanager
    def stoppable(self, flag):
        """The launches run in another thread, as they would on another device."""
        self._local.queue = queue = []
        try:
            yield
        finally:
            self._local.queue = None
        with ThreadPoolExecutor(1) as device:
            try:
                device.submit(lambda: [work() for work in queue]).result()
            except BaseException:
                flag.memory[:8] = 0xFF
                raise

    def gemm(self, sizes, dtype, a, b, c):
        batch, m, n, k = sizes

        def matrices(matrix, rows, columns, dtype):
            assert matrix.leading >= rows
            shape, strides = (batch, rows, columns), (matrix.batch_stride, 1, matrix.leading)
            cells = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
            memory = (ctypes.c_char * (cells * dtype.itemsize)).from_address(matrix.pointer)
            return np.ndarray(shape, dtype, memory, 0, [s * dtype.itemsize for s in strides])

        left, right = (matrices(x, k, w, dtype).astype("f4") for x, w in ((a, m), (b, n)))
        with np.errstate(all="ignore"):
            matrices(c, m, n, np.dtype("f4"))[...] = left.swapaxes(1, 2) @ right

    def synchronize(self):
        self.waits += 1
