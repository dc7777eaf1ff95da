// Barriers and the copies that they wait for. With HARDWARE these are mbarrier and cp.async
// instructions. Without, a barrier is a word that changes by compare-and-swap, and a copy is made
// at once.
#pragma once
#include "cube.cuh"

__device__ __forceinline__ void copy_now(u8* target, const u8* source, u32 nbytes, u32 size) {
  u32 at = 0;
  if (((u64)target | (u64)source) % 16 == 0) {
    for (; at + 16 <= nbytes; at += 16) *(u128*)(target + at) = *(const u128*)(source + at);
  }
  for (; at < size; ++at) target[at] = at < nbytes ? source[at] : 0;
}

#if HARDWARE
// On sm_120 a load into a cluster's memory becomes a call into the driver.
#if __CUDA_ARCH__ >= 1200
#define LOAD_SPACE "shared::cta"
#else
#define LOAD_SPACE "shared::cluster"
#endif

__device__ __forceinline__ u32 shared_address(const void* at) { return __cvta_generic_to_shared(at); }
#endif

__device__ __forceinline__ void proxy_fence() {
#if HARDWARE
  asm volatile("fence.proxy.async;" ::: "memory");
#endif
}

template <int SIZE> __device__ __forceinline__ void copy_loose(u8* target, const u8* source, u32 nbytes) {
#if HARDWARE
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(target)),
               "l"(__cvta_generic_to_global(source)), "n"(SIZE), "r"(nbytes)
               : "memory");
#else
  copy_now(target, source, nbytes, SIZE);
#endif
}

struct Barrier {
  u64 state;
  // The hardware's state is opaque, and a misuse of it kills the context. These stand beside it.
  u32 count, arrivals;
  i32 outstanding, expected[2];  // bytes; the latter by the phase's parity
  u32 padding;

#if HARDWARE
  __device__ __forceinline__ u32 address() const { return shared_address(&state); }

  __device__ __forceinline__ void start(u32 n) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(n) : "memory");
    proxy_fence();
  }

  __device__ __forceinline__ void lower_pending(u32 n) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(n) : "memory");
  }

  __device__ __forceinline__ void raise_bytes(u32 n) {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(n)
                 : "memory");
  }

  __device__ __forceinline__ bool has_passed(u32 parity) {
    u32 passed;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
                 "selp.u32 %0, 1, 0, p; }"
                 : "=r"(passed)
                 : "r"(address()), "r"(parity)
                 : "memory");
    return passed;
  }

  __device__ __forceinline__ void commit() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }
#else
  // The state is the bytes outstanding in its high half, then the parity, then the arrivals pending.
  static constexpr u64 PARITY = 1u << 31;

  __device__ __forceinline__ void change(u32 arrived, u32 nbytes) {
    __threadfence_block();
    for (u64 old = atomic_load(&state);;) {
      u64 now = old - arrived + ((u64)nbytes << 32);
      if ((now & ~PARITY) == 0) now = (now ^ PARITY) | count;
      const u64 seen = atomic_cas(&state, old, now);
      if (seen == old) return;
      old = seen;
    }
  }

  __device__ __forceinline__ void start(u32 n) { state = n; }
  __device__ __forceinline__ void lower_pending(u32 n) { change(n, 0); }
  __device__ __forceinline__ void raise_bytes(u32 n) { change(0, n); }
  __device__ __forceinline__ void commit() {}

  __device__ __forceinline__ bool has_passed(u32 parity) {
    const bool passed = (atomic_load(&state) >> 31 & 1) != parity;
    __threadfence_block();
    return passed;
  }
#endif

  __device__ __forceinline__ u32 parity() { return atomic_load(&arrivals) / count % 2; }

  __device__ __forceinline__ void init(u32 n) {
#if HARDWARE
    if (count) asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
#endif
    count = n;
    arrivals = outstanding = expected[0] = expected[1] = 0;
    start(n);
  }

  __device__ __forceinline__ i32 expect(u32 n) {
    if (!n) return 0;
    const i32 total = atomic_add(&outstanding, (i32)n) + n;
    atomic_add(&expected[parity()], (i32)n);
    if (total < 1 << 20) raise_bytes(n);
    return total;
  }

  __device__ __forceinline__ i32 arrive(u32 n) {
    const u32 before = atomic_add(&arrivals, n), phase = before / count, taken = before % count + n;
    if (taken > count || !has_passed(~phase & 1)) return -1;
    if (taken == count) expected[~phase & 1] = 0;
    lower_pending(n);
    return phase & 1;
  }

  // Follows the start of a copy that reports its bytes.
  __device__ __forceinline__ void deliver(u32 n) {
    atomic_add(&outstanding, -(i32)n);
#if !HARDWARE
    change(0, -n);
#endif
  }

  __device__ __forceinline__ bool wait(Cube& cube, int place, int number, u32 awaited) {
    for (u64 since = 0; !has_passed(awaited);) {
      if (cube.gives_up(since)) {
        // Once all have arrived, the count of arrivals is a phase ahead of the barrier.
        const i64 pending = parity() == awaited ? count - atomic_load(&arrivals) % count : 0;
        const i64 nbytes = atomic_load(&expected[awaited]);
        cube.leave_wait({place + 1, number, awaited, pending, nbytes, nbytes - atomic_load(&outstanding)});
        return false;
      }
    }
    return true;
  }

  __device__ __forceinline__ void copy_counted(u8* target, const u8* source, u32 nbytes) {
    if (!nbytes) return;
#if HARDWARE
    asm volatile("cp.async.bulk." LOAD_SPACE ".global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(shared_address(target)), "l"(__cvta_generic_to_global(source)), "r"(nbytes),
                 "r"(address())
                 : "memory");
#else
    copy_now(target, source, nbytes, nbytes);
#endif
    deliver(nbytes);
  }

  // Only a copy from global to shared memory can be asynchronous.
  template <bool MAY_DEFER> __device__ __forceinline__ void copy_held(u8* target, const u8* source, u32 nbytes) {
    if (MAY_DEFER && ((u64)target | (u64)source | nbytes) % 16 == 0) {
      for (u32 at = 0; at < nbytes; at += 16) copy_loose<16>(target + at, source + at, 16);
      commit();
    } else {
      copy_now(target, source, nbytes, nbytes);
    }
  }
};

// They follow the kernel's own shared memory.
__device__ __forceinline__ Barrier* uninitialised_barriers(const Cube& cube, int count) {
  Barrier* const barriers = (Barrier*)(cube.shared + ROOM_BYTES) - count;
  for (int i = threadIdx.x; i < count; i += blockDim.x) barriers[i].count = 0;
  if (count) __barrier_sync(0);
  return barriers;
}
