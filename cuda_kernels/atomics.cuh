// Atomics under one name for each operation, whatever the type. Each gives the old value.
#pragma once
#include "types.cuh"

// CUDA has these for unsigned words alone, and the bits are the same.
#define ON_WORDS(name, intrinsic)                                            \
  template <class T> __device__ __forceinline__ T name(T* at, T value) {     \
    typedef typename WordOf<8 * sizeof(T)>::type Word;                       \
    return (T)intrinsic((Word*)at, (Word)value);                             \
  }
ON_WORDS(atomic_add, atomicAdd)
ON_WORDS(atomic_and, atomicAnd)
ON_WORDS(atomic_or, atomicOr)
ON_WORDS(atomic_xor, atomicXor)
ON_WORDS(atomic_swap, atomicExch)
#undef ON_WORDS

__device__ __forceinline__ f32 atomic_add(f32* at, f32 value) { return atomicAdd(at, value); }
__device__ __forceinline__ f64 atomic_add(f64* at, f64 value) { return atomicAdd(at, value); }
template <class T> __device__ __forceinline__ T atomic_min(T* at, T value) { return atomicMin(at, value); }
template <class T> __device__ __forceinline__ T atomic_max(T* at, T value) { return atomicMax(at, value); }
template <class T> __device__ __forceinline__ T atomic_load(T* at) { return *(volatile T*)at; }

template <class T> __device__ __forceinline__ T atomic_cas(T* at, T expected, T value) {
  typedef typename WordOf<8 * sizeof(T)>::type Word;
  return (T)atomicCAS((Word*)at, (Word)expected, (Word)value);
}

// There is no instruction for it.
__device__ __forceinline__ u16 atomic_swap(u16* at, u16 value) {
  for (u16 old = 0;;) {
    const u16 seen = atomic_cas(at, old, value);
    if (seen == old) return old;
    old = seen;
  }
}
