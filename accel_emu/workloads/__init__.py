"""Programs for the emulated chips, written on the public API alone."""

from accel_emu.workloads.checkpoints import Checkpoint
from accel_emu.workloads.collectives import all_gather, all_reduce, all_to_all, reduce_scatter
from accel_emu.workloads.convolution import Conv2d, Window, conv2d, patches
from accel_emu.workloads.llama.model import Llama
from accel_emu.workloads.matrix_product import matmul, operand_dtype, profile_matmul

__all__ = [
    "Checkpoint",
    "Conv2d",
    "Llama",
    "Window",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "conv2d",
    "matmul",
    "operand_dtype",
    "patches",
    "profile_matmul",
    "reduce_scatter",
]
