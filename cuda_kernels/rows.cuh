// What the kernels of a gather or scatter share. `check_rows.cu` runs first, then `move_rows.cu`.
#pragma once
#include "loops.cuh"

enum Column { ROWS, TABLE, INDEX, ORDER };

// The first bad index since the host last looked, and the latest operation that had one.
struct Faults {
  u64 first_operation, latest_operation;
  i64 value;
};

struct Arguments {
  u8* rows;
  u8* table;
  const i32* index;
  Faults* faults;
  u64* claims;  // scatter only: for each row of the table, the greatest ORDER that targets it
  u64 operation;
  i64 starts[4];
  i64 table_origin, row_stride, claim_stride;
  u64 table_rows, divisor;
  Loops<4> across;
  Divisor row_words;
  Loops<2> within;  // destination, then source
};

struct Row {
  i64 at[4];
  i32 value;
  bool in_range;
};

__device__ __forceinline__ Row find_row(const Arguments& args, Count n) {
  const Offsets<4> offsets = args.across.locate(n);
  Row row;
#pragma unroll
  for (int c = 0; c < 4; ++c) row.at[c] = args.starts[c] + offsets.at[c];
  row.value = args.index[row.at[INDEX]];
  const u32 number = (u32)row.value / (u32)args.divisor;
  row.in_range = row.value >= 0 && number < args.table_rows;
  row.at[TABLE] += number * args.row_stride;
  return row;
}
