// Gathers rows of a table, or with SCATTER stores them. Each thread moves one word of BITS bits.
#include "rows.cuh"

__device__ __forceinline__ void move_word(u8* destination, i64 to, const u8* source, i64 from) {
#if BITS == 4
  // Another thread may own the other half of the byte.
  u32* const word = (u32*)destination + to / 8;
  const u32 shift = to % 8 * 4, value = source[from / 2] >> from % 2 * 4;
  atomicXor(word, ((*word >> shift ^ value) & 0xF) << shift);
#else
  typedef WordOf<BITS>::type Word;
  ((Word*)destination)[to] = ((const Word*)source)[from];
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS) run(const __grid_constant__ Arguments args) {
  Count n = (Count)blockIdx.x * THREADS + threadIdx.x;
  const Count word = args.row_words.take_remainder(n);
  if (n >= (Count)args.across.count || args.faults->latest_operation == args.operation) return;
  const Row row = find_row(args, n);
  if (!row.in_range) return;  // the user may have changed an exported index since the check
  const Offsets<2> inside = args.within.locate(word);
  const i64 in_table = args.table_origin + row.at[TABLE];
#if SCATTER
  if (args.claims[row.at[TABLE] / args.claim_stride] != (u64)row.at[ORDER]) return;
  move_word(args.table, in_table + inside.at[0], args.rows, row.at[ROWS] + inside.at[1]);
#else
  move_word(args.rows, row.at[ROWS] + inside.at[0], args.table, in_table + inside.at[1]);
#endif
}
