// Copies a loop nest in words of BITS bits. Neighbouring threads write neighbouring words.
//
// This is also every shuffle: each chip or cluster is one start, so a shuffle is one launch.
#include "loops.cuh"

typedef WordOf<BITS>::type Word;
constexpr int WORDS_PER_THREAD = 4;

struct Arguments {
  Word* destination;
  const Word* source;
  Loops<2> nest;
  Start starts[MAX_STARTS];
};

extern "C" __global__ void __launch_bounds__(THREADS) run(const __grid_constant__ Arguments args) {
  Word* const destination = args.destination + args.starts[blockIdx.y].destination;
  const Word* const source = args.source + args.starts[blockIdx.y].source;
  const Count first = (Count)blockIdx.x * (THREADS * WORDS_PER_THREAD) + threadIdx.x;
  const Count count = (Count)args.nest.count;

  // All loads are issued before the first store waits for one.
  Word words[WORDS_PER_THREAD];
  Offset targets[WORDS_PER_THREAD];
#pragma unroll
  for (int i = 0; i < WORDS_PER_THREAD; ++i) {
    if (first + i * THREADS < count) {
      const Offsets<2> offsets = args.nest.locate(first + i * THREADS);
      targets[i] = offsets.at[0];
      words[i] = source[offsets.at[1]];
    }
  }
#pragma unroll
  for (int i = 0; i < WORDS_PER_THREAD; ++i) {
    if (first + i * THREADS < count) destination[targets[i]] = words[i];
  }
}
