"""The CUDA back end: CuPy holds the memory, and NVRTC compiles the kernels."""
