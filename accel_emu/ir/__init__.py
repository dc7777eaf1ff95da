"""The typed kernel IR, its table of operations, and its LLVM and CUDA emitters."""
