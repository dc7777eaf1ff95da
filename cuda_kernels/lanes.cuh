// What the CUDA emitter's kernels are written on: vectors, and accesses of a stated alignment.
#pragma once
#include "atomics.cuh"
#include "types.cuh"

template <class T, int N> struct Lanes {
  T at[N];
};

template <class To, class From> __device__ __forceinline__ To bitcast(const From& from) {
  static_assert(sizeof(To) == sizeof(From), "a bitcast keeps the size");
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// A value as the widest words that its alignment allows.
template <class T, int ALIGNMENT> struct Words {
  typedef typename WordOf<8 * (ALIGNMENT < 16 ? ALIGNMENT : 16)>::type Word;
  static constexpr int COUNT = sizeof(T) / sizeof(Word);
  Word at[COUNT];
};

template <class T, int ALIGNMENT> __device__ __forceinline__ T load(const u8* address) {
  typedef Words<T, ALIGNMENT> Value;
  Value words;
#pragma unroll
  for (int i = 0; i < Value::COUNT; ++i) words.at[i] = ((const typename Value::Word*)address)[i];
  return bitcast<T>(words);
}

template <int ALIGNMENT, class T> __device__ __forceinline__ void store(u8* address, const T& value) {
  typedef Words<T, ALIGNMENT> Value;
  const Value words = bitcast<Value>(value);
#pragma unroll
  for (int i = 0; i < Value::COUNT; ++i) ((typename Value::Word*)address)[i] = words.at[i];
}

// These round correctly, so the CPU gives the same bits.
__device__ __forceinline__ f32 fused(f32 x, f32 y, f32 z) { return fmaf(x, y, z); }
__device__ __forceinline__ f64 fused(f64 x, f64 y, f64 z) { return fma(x, y, z); }
__device__ __forceinline__ f32 root(f32 x) { return sqrtf(x); }
__device__ __forceinline__ f64 root(f64 x) { return sqrt(x); }
__device__ __forceinline__ f32 rounded_down(f32 x) { return floorf(x); }
__device__ __forceinline__ f64 rounded_down(f64 x) { return floor(x); }
__device__ __forceinline__ f32 rounded(f32 x) { return rintf(x); }
__device__ __forceinline__ f64 rounded(f64 x) { return rint(x); }

__device__ __forceinline__ i64 first_item() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }
__device__ __forceinline__ i64 item_step() { return (i64)gridDim.x * blockDim.x; }
