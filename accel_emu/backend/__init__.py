"""The commands that touch data. Only these exist twice, for the CPU and for CUDA."""
