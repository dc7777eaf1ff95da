// Loads boxes of a tensor into their stages or, with STORE, stores them. Tiled and im2col boxes,
// strided tiles and the tensor writer all run here.
//
// A thread moves UNIT bytes, which is 16 unless an address is less aligned, of ITEM-byte elements.
// With HAS_FUNCTION, the source before this file defines `convert(item, other)`, which rounds a
// loaded element or reduces a stored one.
#include "chunks.cuh"

typedef WordOf<8 * ITEM>::type Item;
typedef TensorChunk<Item, UNIT / ITEM> InTensor;
typedef InTensor::Values Chunk;
constexpr int CHUNKS_PER_THREAD = 4;

struct Arguments {
  u8* tensor;
  u8* staged;
  const Box<AXES>* boxes;
  i64 tensor_repeat, staged_repeat;
  u64 count;  // of chunks
  Divisor box_count, rows, row_chunks;
  u64 fill;
  Traversal<AXES> traversal;
};

struct Place {
  InTensor in_tensor;
  u8* in_stage;
};

__device__ __forceinline__ Place find(const Arguments& args, Count n) {
  const Count byte = args.row_chunks.take_remainder(n) * UNIT;
  const Count row = args.rows.take_remainder(n);
  const Box<AXES>& box = args.boxes[args.box_count.take_remainder(n)];
  return {
      InTensor::find(args.tensor + (i64)n * args.tensor_repeat, args.traversal, box, row, byte),
      args.staged + (i64)n * args.staged_repeat + box.staged + args.traversal.staged(row, byte),
  };
}

__device__ __forceinline__ Chunk converted(const Place& place, Chunk chunk) {
#if HAS_FUNCTION
  Chunk result = STORE ? place.in_tensor.read(0) : chunk;
#pragma unroll
  for (int i = 0; i < UNIT / ITEM; ++i) {
    if (i < place.in_tensor.items) convert((u8*)&result.at[i], (u8*)&chunk.at[i]);
  }
  return result;
#else
  return chunk;
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS) run(const __grid_constant__ Arguments args) {
  const Count first = (Count)blockIdx.x * (THREADS * CHUNKS_PER_THREAD) + threadIdx.x;

  // All loads are issued before the first store waits for one.
  Place places[CHUNKS_PER_THREAD];
  Chunk chunks[CHUNKS_PER_THREAD];
#pragma unroll
  for (int i = 0; i < CHUNKS_PER_THREAD; ++i) {
    if (first + i * THREADS < (Count)args.count) {
      places[i] = find(args, first + i * THREADS);
      chunks[i] = STORE ? load<Chunk, UNIT>(places[i].in_stage) : places[i].in_tensor.read(args.fill);
    }
  }
#pragma unroll
  for (int i = 0; i < CHUNKS_PER_THREAD; ++i) {
    if (first + i * THREADS < (Count)args.count) {
      const Chunk chunk = converted(places[i], chunks[i]);
      if (STORE) {
        places[i].in_tensor.write(chunk);
      } else {
        store<UNIT>(places[i].in_stage, chunk);
      }
    }
  }
}
