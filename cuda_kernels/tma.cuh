// A tensor map as a kernel's argument, and the software form of its copies. The instructions of
// the hardware form depend on the rank, so the emitter writes those.
#pragma once
#include "barriers.cuh"
#include "chunks.cuh"

template <int RANK> struct Map {
  alignas(64) u8 descriptor[128];  // the driver's, with HARDWARE
  u8* tensor;
  u64 fill;
  Traversal<RANK> traversal;

  // `box.staged` is the offset in shared memory, so the swizzle follows the address.
  template <class Item, bool STORE, class Round>
  __device__ __noinline__ void copy(u8* shared, const Box<RANK> box, u32 rows, u32 row_bytes,
                                    Round round) const {
    typedef TensorChunk<Item, 16 / sizeof(Item)> Chunk;
    for (u32 row = 0; row < rows; ++row) {
      for (u32 byte = 0; byte < row_bytes; byte += 16) {
        const Chunk chunk = Chunk::find(tensor, traversal, box, row, byte);
        u8* const staged = shared + traversal.swizzle.apply(box.staged + row * traversal.pitch + byte);
        if (STORE) {
          chunk.write(load<typename Chunk::Values, 16>(staged));
        } else {
          typename Chunk::Values values = chunk.read((Item)fill);
          for (int i = 0; i < chunk.items; ++i) round((u8*)&values.at[i]);
          store<16>(staged, values);
        }
      }
    }
  }
};

__device__ __forceinline__ void commit_stores() {
#if HARDWARE
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
#endif
}

template <int PENDING, bool ONLY_READ> __device__ __forceinline__ void wait_for_stores() {
#if HARDWARE
  if (ONLY_READ) {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
  } else {
    asm volatile("cp.async.bulk.wait_group %0;" ::"n"(PENDING) : "memory");
  }
#endif
}
