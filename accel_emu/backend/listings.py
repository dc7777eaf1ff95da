"""A cube kernel's code for each back end, whichever one runs."""

from accel_emu.ir.cube_nodes import CubeKernel


def cuda_source(kernel: CubeKernel) -> str:
    from accel_emu.backend.cuda import cubes

    return cubes.source(kernel, has_tma=True)


def llvm_ir(kernel: CubeKernel) -> str:
    from accel_emu.backend.cpu.cubes import runner

    return runner.llvm_ir(kernel)
