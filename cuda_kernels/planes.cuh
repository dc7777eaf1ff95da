// Operations across the `active` units of a plane, as `accel_emu/ir/cube_nodes.py` defines them.
#pragma once
#include "lanes.cuh"

template <class T> __device__ __forceinline__ T shuffled(u32 active, T value, int source) {
  typedef typename WordOf<8 * sizeof(T)>::type Bits;
  typedef typename WordOf<(sizeof(T) > 4 ? 64 : 32)>::type Word;
  return bitcast<T>((Bits)__shfl_sync(active, (Word)bitcast<Bits>(value), source));
}

template <class T> __device__ __forceinline__ T exchanged(u32 active, T value, int source) {
  return shuffled(active, value, active >> source & 1 ? source : threadIdx.x % 32);
}

// Every active lane of a group holds the group's result, so any of them can stand for it.
template <class T, class Join> __device__ __forceinline__ T reduced(u32 active, T value, Join join) {
  const u32 lane = threadIdx.x % 32;
#pragma unroll
  for (u32 width = 1; width < 32; width *= 2) {
    const u32 others = active & ((1u << width) - 1) << ((lane ^ width) & -width);
    const T other = shuffled(active, value, others ? __ffs(others) - 1 : lane);
    if (others) value = lane & width ? join(other, value) : join(value, other);
  }
  return value;
}
