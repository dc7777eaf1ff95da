// A loop nest as a kernel argument. `accel_emu/backend/cuda/arguments.py` packs these structs,
// whose fields are all 64 bits wide.
//
// WIDE is 1 where a count or an offset within a nest passes 31 bits.
#pragma once
#include "types.cuh"

#if WIDE
typedef u64 Count;
typedef i64 Offset;
#else
typedef u32 Count;
typedef i32 Offset;
#endif

constexpr int THREADS = 256;
constexpr int MAX_RANK = 8;
constexpr int MAX_STARTS = 64;

struct Divisor {
  u64 value, multiplier, shift;

  // Leaves the quotient in `n`. Below 2^31, a multiplication and a shift do the division.
  __device__ __forceinline__ Count take_remainder(Count& n) const {
    const Count quotient = WIDE ? n / value : (__umulhi((u32)n, (u32)multiplier) + n) >> (u32)shift;
    const Count remainder = n - quotient * (Count)value;
    n = quotient;
    return remainder;
  }
};

template <int COLUMNS> struct Offsets {
  Offset at[COLUMNS];
};

template <int COLUMNS> struct Loops {
  u64 rank, count;
  struct {
    Divisor extent;
    i64 strides[COLUMNS];
  } loops[MAX_RANK];  // innermost first

  // Where step `n` of the whole nest lies in each column.
  __device__ __forceinline__ Offsets<COLUMNS> locate(Count n) const {
    Offsets<COLUMNS> offsets = {};
#pragma unroll
    for (int level = 0; level < MAX_RANK; ++level) {
      if (level >= (int)rank) break;
      const Offset step = (Offset)loops[level].extent.take_remainder(n);
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c) offsets.at[c] += step * (Offset)loops[level].strides[c];
    }
    return offsets;
  }
};

// One launch runs its nest from several places: `blockIdx.y` picks a pair of offsets.
struct Start {
  i64 destination, source;
};
