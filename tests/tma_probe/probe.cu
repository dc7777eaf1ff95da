// One TMA copy between a tensor and a stage in shared memory. The source before this file defines
// LOADS, and COPY as the instruction; its operands are listed in `issue`.
#include "types.cuh"

constexpr int MOST_BYTES = 32 << 10, PERIOD = 1024;

struct Arguments {
  alignas(64) u8 map[128];
  u8* stage;  // what shared memory holds before the copy, and then what it holds after
  u32* finished;
  u32 stage_bytes, payload_bytes;
  i32 coords[5], offsets[3];
};

__device__ void issue(const Arguments& args, u32 stage, u32 barrier) {
  const i32 *c = args.coords, *o = args.offsets;
  asm volatile(COPY ::"l"(args.map), "r"(stage), "r"(barrier), "r"(c[0]), "r"(c[1]), "r"(c[2]),
               "r"(c[3]), "r"(c[4]), "h"((u16)o[0]), "h"((u16)o[1]), "h"((u16)o[2])
               : "memory");
}

// A wrong guess at the byte count must not hang the probe, so the wait has an end.
__device__ bool load(const Arguments& args, u32 stage, u32 barrier) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier) : "memory");
  asm volatile("fence.proxy.async;" ::: "memory");
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier),
               "r"(args.payload_bytes)
               : "memory");
  issue(args, stage, barrier);
  // All the bytes land meanwhile, even if there are more than were expected.
  for (const long long start = clock64(); clock64() - start < 4000000;) {}
  u32 done;
  asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0;"
               "selp.u32 %0, 1, 0, p; }"
               : "=r"(done)
               : "r"(barrier)
               : "memory");
  return done;
}

__device__ bool store(const Arguments& args, u32 stage) {
  issue(args, stage, 0);
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory");
  return true;
}

extern "C" __global__ void run(const __grid_constant__ Arguments args) {
  __shared__ u8 room[MOST_BYTES + PERIOD];
  __shared__ u64 barrier;
  u8* const stage = room + (0u - (u32)__cvta_generic_to_shared(room)) % PERIOD;
  for (u32 i = threadIdx.x; i < args.stage_bytes; i += blockDim.x) stage[i] = args.stage[i];
  asm volatile("fence.proxy.async;" ::: "memory");
  __syncthreads();
  if (threadIdx.x == 0) {
    const u32 at = __cvta_generic_to_shared(stage);
    *args.finished = LOADS ? load(args, at, __cvta_generic_to_shared(&barrier)) : store(args, at);
  }
  __syncthreads();
  for (u32 i = threadIdx.x; i < args.stage_bytes; i += blockDim.x) args.stage[i] = stage[i];
}
