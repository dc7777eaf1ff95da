// Just enough of CUDA to run its kernels on the host. Blocks run one after another. A block's
// threads are fibers, and each runs until it returns or reaches __syncthreads().
#pragma once
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 {
  unsigned x, y, z;
};
static dim3 threadIdx, blockIdx, blockDim, gridDim;

static inline float __fadd_rn(float a, float b) { return a + b; }
static inline float __fsub_rn(float a, float b) { return a - b; }
static inline float __fmul_rn(float a, float b) { return a * b; }
static inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }

static inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

template <class T> static T exchange(T* at, T value) {
  const T old = *at;
  *at = value;
  return old;
}
template <class T> static T atomicXor(T* at, T value) { return exchange<T>(at, *at ^ value); }
template <class T> static T atomicMax(T* at, T value) { return exchange(at, value > *at ? value : *at); }
template <class T> static T atomicCAS(T* at, T expected, T value) {
  return exchange(at, *at == expected ? value : *at);
}

namespace twin {
constexpr int MAX_THREADS = 1024, STACK_BYTES = 1 << 15;
static ucontext_t scheduler, fibers[MAX_THREADS];
static bool finished[MAX_THREADS], in_fiber, synchronised;
static char stacks[MAX_THREADS][STACK_BYTES];
static void (*body)();

static void fiber_main() {
  body();
  finished[threadIdx.x] = true;
}

static void start(unsigned thread) {
  getcontext(&fibers[thread]);
  fibers[thread].uc_stack = {stacks[thread], 0, STACK_BYTES};
  fibers[thread].uc_link = &scheduler;
  makecontext(&fibers[thread], fiber_main, 0);
  finished[thread] = false;
}

static void resume(unsigned thread) {
  threadIdx.x = thread;
  in_fiber = true;
  swapcontext(&scheduler, &fibers[thread]);
  in_fiber = false;
}

// Threads run from last to first, so that code which counts on their order fails.
static void run_block() {
  unsigned thread = blockDim.x - 1;
  synchronised = false;
  start(thread);
  resume(thread);
  if (!synchronised) {  // then no thread of the block does, and plain calls are much faster
    while (thread--) {
      threadIdx.x = thread;
      body();
    }
    return;
  }
  while (thread--) {
    start(thread);
    resume(thread);
  }
  for (unsigned waiting = blockDim.x; waiting;) {
    waiting = 0;
    for (thread = blockDim.x; thread--;) waiting += !finished[thread];
    if (waiting && waiting != blockDim.x) abort();  // a barrier in divergent code
    for (thread = waiting; thread--;) resume(thread);
  }
}

// Gives the size of the kernel's argument, and runs nothing if that is not `nbytes`.
template <class Arguments>
static long launch(void (*kernel)(Arguments), dim3 grid, unsigned threads, const char* bytes, long nbytes) {
  static Arguments arguments;
  static void (*entry)(Arguments);
  if (nbytes != sizeof(Arguments)) return sizeof(Arguments);
  memcpy(&arguments, bytes, nbytes);
  entry = kernel;
  body = [] { entry(arguments); };
  gridDim = grid;
  blockDim = {threads, 1, 1};
  for (blockIdx.y = grid.y; blockIdx.y--;) {
    for (blockIdx.x = grid.x; blockIdx.x--;) run_block();
  }
  return nbytes;
}
}  // namespace twin

static inline void __syncthreads() {
  if (!twin::in_fiber) abort();  // a barrier in divergent code
  twin::synchronised = true;
  swapcontext(&twin::fibers[threadIdx.x], &twin::scheduler);
}

#define TWIN_ENTRY                                                                             \
  extern "C" long launch(unsigned x, unsigned y, unsigned threads, const char* bytes, long n) { \
    return twin::launch(run, {x, y, 1}, threads, bytes, n);                                    \
  }
