"""Compiles CUDA source to a cubin. It needs no GPU.

CuPy's own route adds `-ftz=true`, which would flush subnormals that kernels must see.
"""

from functools import cache
from pathlib import Path

from accel_emu.backend.cache import cached
from accel_emu.errors import BackendError

KERNELS = Path(__file__).resolve().parents[3] / "cuda_kernels"


@cache
def kernel_files() -> dict[str, str]:
    return {path.name: path.read_text() for path in sorted(KERNELS.glob("*.cu*"))}


def instantiate(name: str, **constants: int) -> str:
    """The source of one hand-written kernel, with its compile-time constants set."""
    defines = "".join(f"#define {key} {int(value)}\n" for key, value in constants.items())
    return f'{defines}#include "{name}.cu"\n'


def compile(source: str, architecture: int) -> bytes:
    from cupy.cuda import nvrtc

    files = kernel_files()
    options = [f"--gpu-architecture=sm_{architecture}", "--std=c++17", "--fmad=false", "-lineinfo"]

    def build() -> bytes:
        headers = [text.encode() for text in files.values()]
        program = nvrtc.createProgram(source, "kernel.cu", headers, [n.encode() for n in files])
        try:
            nvrtc.compileProgram(program, options)
            return bytes(nvrtc.getCUBIN(program)) + b"\0"  # CuPy drops the last byte
        except nvrtc.NVRTCError as error:
            log = nvrtc.getProgramLog(program)
            raise BackendError(f"NVRTC failed for sm_{architecture}: {error}\n{log}") from None
        finally:
            nvrtc.destroyProgram(program)

    return cached(f"nvrtc {nvrtc.getVersion()} {options} {files}\n{source}", build)
