// Matrix products on fragments, in steps of 16 x 8 x 16. From sm_80 on a step is one `mma.sync`.
// The plain form takes the same registers, and sums in order.
//
// The source before this file defines `widen_f16` and `widen_bf16`.
#pragma once
#include "lanes.cuh"

enum Input { F16, BF16, I8 };

struct Place {
  i32 row, column;
};

// Where the PTX ISA puts a unit's elements. The elements of further steps follow in order.
__device__ __forceinline__ Place place_in_a(int element, int) {
  const int lane = threadIdx.x % 32;
  return {lane / 4 + (element & 2) * 4 + element / 8 * 16, lane % 4 * 2 + element % 2 + (element & 4) * 2};
}

__device__ __forceinline__ Place place_in_b(int element, int) {
  const int lane = threadIdx.x % 32;
  return {lane % 4 * 2 + element % 2 + (element & 2) * 4, lane / 4 + element / 4 * 8};
}

__device__ __forceinline__ Place place_in_c(int element, int columns) {
  const int lane = threadIdx.x % 32, step = element / 4, across = columns / 8;
  return {lane / 4 + (element & 2) * 4 + step / across * 16, lane % 4 * 2 + element % 2 + step % across * 8};
}

template <Input INPUT> __device__ __forceinline__ f32 widened(u32 pair, int half) {
  alignas(4) u8 cell[4];
  store<4>(cell, pair >> 16 * half);
  INPUT == F16 ? widen_f16(cell) : widen_bf16(cell);
  return load<f32, 4>(cell);
}

template <Input INPUT>
__device__ __forceinline__ void step(Lanes<f32, 4>& sums, const Lanes<u32, 4>& a, const Lanes<u32, 2>& b) {
#if __CUDA_ARCH__ >= 800
#define STEP(type)                                                                              \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, " \
               "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                  \
               : "+f"(sums.at[0]), "+f"(sums.at[1]), "+f"(sums.at[2]), "+f"(sums.at[3])         \
               : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b.at[0]), "r"(b.at[1]))
  if (INPUT == F16) STEP("f16"); else STEP("bf16");
#undef STEP
#else
  const int lane = threadIdx.x % 32;
  for (int pair = 0; pair < 8; ++pair) {
    u32 rows[2], columns[2];
    for (int i = 0; i < 2; ++i) {
      rows[i] = __shfl_sync(~0u, pair < 4 ? a.at[i] : a.at[2 + i], lane / 4 * 4 + pair % 4);
      columns[i] = __shfl_sync(~0u, pair < 4 ? b.at[0] : b.at[1], (lane % 4 * 2 + i) * 4 + pair % 4);
    }
    for (int i = 0; i < 8; ++i) {
      const f32 left = widened<INPUT>(rows[i / 2 % 2], i / 4), right = widened<INPUT>(columns[i % 2], i / 4);
      sums.at[i % 4] = fused(left, right, sums.at[i % 4]);
    }
  }
#endif
}

// The hardware gives each unit four depths in a row. A unit's own four serve as well, since both
// operands have the same ones and integer sums have no order.
template <Input>
__device__ __forceinline__ void step(Lanes<i32, 4>& sums, const Lanes<u16, 4>& a, const Lanes<u16, 2>& b) {
  const u32 rows[2] = {a.at[0] | (u32)a.at[2] << 16, a.at[1] | (u32)a.at[3] << 16}, column = bitcast<u32>(b);
#if __CUDA_ARCH__ >= 800
  asm volatile("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
               "{%0, %1, %2, %3};"
               : "+r"(sums.at[0]), "+r"(sums.at[1]), "+r"(sums.at[2]), "+r"(sums.at[3])
               : "r"(rows[0]), "r"(rows[1]), "r"(column));
#else
  const int lane = threadIdx.x % 32;
  for (int quad = 0; quad < 4; ++quad) {
    for (int i = 0; i < 4; ++i) {
      const u32 left = __shfl_sync(~0u, rows[i / 2], lane / 4 * 4 + quad);
      const u32 right = __shfl_sync(~0u, column, (lane % 4 * 2 + i % 2) * 4 + quad);
      sums.at[i] = __dp4a((i32)left, (i32)right, sums.at[i]);
    }
  }
#endif
}

// A `Pair` is two elements of an operand.
template <Input INPUT, class Pair, class Sum, int ROWS, int COLUMNS>
__device__ __forceinline__ void multiply(const u8* a, const u8* b, const u8* c, u8* d) {
  constexpr int ACROSS = COLUMNS / 8, SIZE = sizeof(Pair);
#pragma unroll
  for (int i = 0; i < ROWS / 16 * ACROSS; ++i) {
    Lanes<Sum, 4> sums = load<Lanes<Sum, 4>, 4>(c + 16 * i);
    step<INPUT>(sums, load<Lanes<Pair, 4>, SIZE>(a + i / ACROSS * 4 * SIZE),
                load<Lanes<Pair, 2>, SIZE>(b + i % ACROSS * 2 * SIZE));
    store<4>(d + 16 * i, sums);
  }
}
