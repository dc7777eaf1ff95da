// The swizzle, as `accel_emu/layout/swizzle.py` defines it.
#pragma once
#include "types.cuh"

struct Swizzle {
  u64 mask;   // the bits that are read
  i64 shift;  // how far right they move

  template <class T> __device__ __forceinline__ T apply(T byte_offset) const {
    const T read = byte_offset & (T)mask;
    return byte_offset ^ (shift > 0 ? read >> (int)shift : read << (int)-shift);
  }
};
