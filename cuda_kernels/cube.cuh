// What every cube kernel has: its launch, its shared memory, and a way to end with an error.
// Nothing traps. A unit that meets a fault records it and returns, and the others then give up.
// `accel_emu/backend/cuda/cubes.py` packs and reads these structs.
//
// With SPILLED, shared memory is larger than this GPU's, and lies in global memory.
#pragma once
#include "lanes.cuh"

#ifdef __CUDA_ARCH__
__device__ __forceinline__ u8* dynamic_shared() {
  extern __shared__ __align__(1024) u8 room[];
  return room;
}

__device__ __forceinline__ u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}
#endif

enum Ending { FAULT = 1, DEADLOCK = 2 };

struct Report {
  u64 ending;  // 0 while all is well; else 4 * the cube's number + an `Ending`, or the host's stop
  u64 printed;
  i64 number, unit, facts[8];
};

struct Waiter {
  i64 place, barrier, parity, pending, expected, delivered;  // `place` counts from 1
};

struct Launch {
  Report* report;
  Waiter* waiters;  // by unit, for the cube that is deadlocked
  u64* prints;
  u8* spill;
  u64 print_words, first_cube, patience;  // the last in nanoseconds
};

struct Cube {
  const Launch& launch;
  u64 number;
  u8* shared;
  u32 passes = 0, tries = 0;

  __device__ __forceinline__ Cube(const Launch& of) : launch(of), number(of.first_cube + blockIdx.x) {
    shared = SPILLED ? of.spill + (u64)blockIdx.x * ROOM_BYTES : dynamic_shared();
  }

  __device__ __forceinline__ u64 ending() const { return atomic_load(&launch.report->ending); }

  __device__ __forceinline__ bool claim(Ending how) const {
    return atomic_cas<u64>(&launch.report->ending, 0, 4 * number + how) == 0;
  }

  // A block must not end while the TMA writes to its shared memory.
  __device__ __forceinline__ void abandon() const {
#if HARDWARE
    for (const u64 since = nanoseconds(); nanoseconds() - since < 500000;) __nanosleep(50000);
#endif
  }

  template <class... Facts> __device__ __forceinline__ void fail(int fault, Facts... facts) const {
    if (claim(FAULT)) {
      const i64 all[] = {(i64)facts..., 0};
      launch.report->number = fault;
      launch.report->unit = threadIdx.x;
      for (int i = 0; i < (int)sizeof...(Facts); ++i) launch.report->facts[i] = all[i];
    }
    abandon();
  }

  // For the end of a long loop's pass.
  __device__ __forceinline__ bool must_stop() { return ++passes % 4096 == 0 && ending(); }

  // For each try of a wait. `since` is 0 at the first.
  __device__ __forceinline__ bool gives_up(u64& since) {
    __nanosleep(20);
    if (++tries % 64) return false;
    if (!since) since = nanoseconds();
    if (nanoseconds() - since > launch.patience) claim(DEADLOCK);
    return ending();
  }

  __device__ __forceinline__ void leave_wait(const Waiter& waiter) const {
    if (ending() == 4 * number + DEADLOCK) launch.waiters[threadIdx.x] = waiter;
    abandon();
  }

  __device__ __forceinline__ bool spin(int place, bool changed, u64& since) {
    if (changed) since = 0;
    if (!gives_up(since)) return true;
    leave_wait({place + 1, -1});
    return false;
  }

  template <class... Values> __device__ __forceinline__ void print(int text, Values... values) const {
    const u64 words[] = {(u64)text + 1, number, threadIdx.x, (u64)values...};
    const u64 count = 3 + sizeof...(Values), at = atomic_add(&launch.report->printed, count);
    for (u64 i = 0; at + count <= launch.print_words && i < count; ++i) launch.prints[at + i] = words[i];
  }
};
