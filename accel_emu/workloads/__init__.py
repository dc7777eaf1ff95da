"""Programs for the emulated chips, written on the public API alone."""

from accel_emu.workloads.matrix_product import matmul, operand_dtype

__all__ = ["matmul", "operand_dtype"]
