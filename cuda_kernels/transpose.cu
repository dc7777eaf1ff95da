// Copies a nest whose source and destination run along different loops, through shared memory,
// so that both sides move whole rows of words.
//
// A word of BITS bits holds PACK cells. With PACK > 1, a thread transposes a square of PACK by
// PACK cells in its registers, and 1- and 2-byte cells still move 128 bytes to a warp.
// The x loops run along the source and the y loops along the destination; both count squares.
#include "loops.cuh"

typedef WordOf<BITS>::type Word;
typedef WordOf<(BITS < 32 ? 32 : BITS)>::type Slot;  // at least one bank wide
constexpr int SIDE = 32;
constexpr int WARPS = THREADS / SIDE;

struct Arguments {
  Word* destination;
  const Word* source;
  Loops<1> x;                    // with strides in the destination
  Loops<1> y;                    // with strides in the source
  i64 destination_row, source_row;  // from one row of a square to the next
  Divisor x_tiles, y_tiles;
  Loops<2> others;
  Start starts[MAX_STARTS];
};

__device__ __forceinline__ void transpose_square(Word (&rows)[PACK]) {
#if PACK == 2
  const u32 first = __byte_perm(rows[0], rows[1], 0x5410);
  rows[1] = __byte_perm(rows[0], rows[1], 0x7632);
  rows[0] = first;
#elif PACK == 4
  const u32 top_left = __byte_perm(rows[0], rows[1], 0x5140);
  const u32 top_right = __byte_perm(rows[0], rows[1], 0x7362);
  const u32 bottom_left = __byte_perm(rows[2], rows[3], 0x5140);
  const u32 bottom_right = __byte_perm(rows[2], rows[3], 0x7362);
  rows[0] = __byte_perm(top_left, bottom_left, 0x5410);
  rows[1] = __byte_perm(top_left, bottom_left, 0x7632);
  rows[2] = __byte_perm(top_right, bottom_right, 0x5410);
  rows[3] = __byte_perm(top_right, bottom_right, 0x7632);
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS) run(const __grid_constant__ Arguments args) {
  // Square (y, x) lies in column x ^ y, so a warp meets every bank once, along either axis.
  __shared__ Slot tile[PACK][SIDE][SIDE];

  Count block = blockIdx.x;
  const Count x_first = args.x_tiles.take_remainder(block) * SIDE;
  const Count y_first = args.y_tiles.take_remainder(block) * SIDE;
  const Offsets<2> base = args.others.locate(block);
  Word* const destination = args.destination + args.starts[blockIdx.y].destination + base.at[0];
  const Word* const source = args.source + args.starts[blockIdx.y].source + base.at[1];
  const int lane = threadIdx.x % SIDE, warp = threadIdx.x / SIDE;

  Word squares[SIDE / WARPS][PACK] = {};
#pragma unroll
  for (int i = 0; i < SIDE / WARPS; ++i) {
    const Count x = x_first + lane, y = y_first + warp + i * WARPS;
    if (x < (Count)args.x.count && y < (Count)args.y.count) {
      const Offset at = args.y.locate(y).at[0] + (Offset)x;
#pragma unroll
      for (int row = 0; row < PACK; ++row) squares[i][row] = source[at + row * (Offset)args.source_row];
    }
  }
#pragma unroll
  for (int i = 0; i < SIDE / WARPS; ++i) {
    const int y = warp + i * WARPS;
    transpose_square(squares[i]);
#pragma unroll
    for (int row = 0; row < PACK; ++row) tile[row][y][lane ^ y] = squares[i][row];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < SIDE / WARPS; ++i) {
    const int column = warp + i * WARPS;
    const Count x = x_first + column, y = y_first + lane;
    if (x < (Count)args.x.count && y < (Count)args.y.count) {
      const Offset at = args.x.locate(x).at[0] + (Offset)y;
#pragma unroll
      for (int row = 0; row < PACK; ++row) {
        destination[at + row * (Offset)args.destination_row] = (Word)tile[row][lane][column ^ lane];
      }
    }
  }
}
