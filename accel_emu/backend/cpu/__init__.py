"""The CPU back end: NumPy holds the memory, and llvmlite compiles the kernels."""
