// Just enough of CUDA to run its kernels on the host. A block's threads are fibers, and each runs
// until it returns or waits. Blocks run one after another, unless one sleeps: then more start, as
// many as a GPU has multiprocessors. Time passes only while nothing happens.
#pragma once
#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 {
  unsigned x, y, z;
};
static dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace twin {
typedef unsigned long long Word;
constexpr int MAX_THREADS = 1024, MAX_BLOCKS = 132, STACK_BYTES = 640 << 10;

struct Fiber {
  jmp_buf context;
  Fiber* next;  // among the idle
  bool finished;
  unsigned mask, source;  // of the warp operation that it waits in, if any; source 32 is a vote
  Word value;
};

struct Block {
  dim3 index;
  unsigned living, arrived, met, generation;
  unsigned char* shared;
  Fiber* threads[MAX_THREADS];  // null once they have returned
};

static jmp_buf scheduler;
static Block blocks[MAX_BLOCKS], *block;
static Fiber *idle, *current;
static bool happened, slept;
static Word clock = 1;
static void (*body)();

// For schedules.h.
static int most_blocks = MAX_BLOCKS, least_idle_rounds;
static void (*before_round)() = [] {}, (*after_block)() = [] {};
static bool (*skips)(unsigned thread) = [](unsigned) { return false; };

static void yield() {
  if (!_setjmp(current->context)) _longjmp(scheduler, 1);
}

static void fiber_main() {
  for (;; current->finished = true) {
    yield();
    body();
  }
}

static Fiber* new_fiber() {
  if (!idle) {
    static ucontext_t context;
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    getcontext(&context);
    context.uc_stack = {mmap(0, STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0), 0, STACK_BYTES};
    makecontext(&context, fiber_main, 0);
    current = idle = new Fiber();
    if (!_setjmp(scheduler)) setcontext(&context);
  }
  Fiber* const fiber = idle;
  idle = fiber->next;
  fiber->finished = false;
  return fiber;
}

static void resume(unsigned thread) {
  threadIdx.x = thread;
  current = block->threads[thread];
  if (!_setjmp(scheduler)) _longjmp(current->context, 1);
}

// Threads run from last to first, so that code which counts on their order fails.
static void run_round() {
  blockIdx = block->index;
  before_round();
  for (unsigned thread = blockDim.x; thread--;) {
    if (!block->threads[thread] || skips(thread)) continue;
    resume(thread);
    if (current->finished) {
      current->next = idle;
      idle = current;
      block->threads[thread] = 0;
      --block->living;
      happened = true;
    }
  }
}

static void start(Block& fresh, Word number, long shared_bytes) {
  fresh.index = {(unsigned)(number % gridDim.x), (unsigned)(number / gridDim.x), 0};
  fresh.living = blockDim.x;
  fresh.arrived = 0;
  if (posix_memalign((void**)&fresh.shared, 1024, shared_bytes + 1)) abort();
  memset(fresh.shared, 0xFF, shared_bytes);
  for (unsigned thread = 0; thread < blockDim.x; ++thread) fresh.threads[thread] = new_fiber();
}

static void run_grid(long shared_bytes, bool is_reversed) {
  const Word total = (Word)gridDim.x * gridDim.y;
  Word started = 0, rounds = 0, idle_rounds = 0;
  happened = slept = false;
  for (int running = 0; running || started < total; ++rounds) {
    const bool stalls = slept && (!happened || rounds % 1024 == 0);
    if (started < total && running < most_blocks && (!running || stalls)) {
      start(blocks[running++], is_reversed ? total - 1 - started : started, shared_bytes);
      ++started;
    }
    happened = slept = false;
    for (block = blocks; block < blocks + running; ++block) {
      run_round();
      if (!block->living) {
        after_block();
        free(block->shared);
        *block-- = blocks[--running];
      }
    }
    idle_rounds = happened ? 0 : idle_rounds + 1;
    if (idle_rounds > least_idle_rounds && (started == total || running == most_blocks)) clock += 10000000;
  }
}

static void synchronise() {
  const unsigned generation = block->generation;
  for (++block->arrived; block->generation == generation; yield()) {
    if (block->arrived == block->living) {
      block->met = block->arrived;
      block->arrived = 0;
      ++block->generation;
      happened = true;
    }
  }
}

// Waits for the mask's threads that have not returned. The last to come works out all the results.
static Word exchange(unsigned mask, Word value, unsigned source) {
  Fiber* const self = current;
  if (!(mask >> threadIdx.x % 32 & 1)) abort();
  if (threadIdx.x / 32 == blockDim.x / 32 && mask >> blockDim.x % 32) abort();
  self->mask = mask, self->value = value, self->source = source;
  while (self->mask) {
    Fiber** const warp = block->threads + threadIdx.x / 32 * 32;  // blocks move between rounds
    Word values[33] = {};
    bool complete = true;
    for (int lane = 0; lane < 32 && complete; ++lane) {
      if (!(mask >> lane & 1) || !warp[lane]) continue;
      complete = warp[lane]->mask == mask;
      values[lane] = warp[lane]->value;
      values[32] |= (Word)!!values[lane] << lane;
    }
    if (!complete) {
      yield();
      continue;
    }
    for (int lane = 0; lane < 32; ++lane) {
      if (mask >> lane & 1 && warp[lane]) warp[lane]->mask = 0, warp[lane]->value = values[warp[lane]->source];
    }
    happened = true;
  }
  return self->value;
}

template <class T> static T replace(T* at, T value) {
  const T old = *at;
  happened |= memcmp(&old, &value, sizeof(T)) != 0;
  *at = value;
  return old;
}

// Gives the size of the kernel's argument, and runs nothing if that is not `nbytes`.
template <class Arguments>
static long launch(void (*kernel)(Arguments), dim3 grid, unsigned threads, long shared_bytes,
                   bool is_reversed, const char* bytes, long nbytes) {
  static Arguments arguments;
  static void (*entry)(Arguments);
  if (nbytes != sizeof(Arguments)) return sizeof(Arguments);
  memcpy(&arguments, bytes, nbytes);
  entry = kernel;
  body = [] { entry(arguments); };
  gridDim = grid;
  blockDim = {threads, 1, 1};
  run_grid(shared_bytes, is_reversed);
  return nbytes;
}
}  // namespace twin

static inline unsigned char* dynamic_shared() { return twin::block->shared; }
static inline twin::Word nanoseconds() { return twin::clock; }
static inline void __nanosleep(unsigned) { twin::slept = true, twin::yield(); }
static inline void __threadfence() {}
static inline void __threadfence_block() {}
static inline void __barrier_sync(unsigned) { twin::synchronise(); }

static inline void __syncthreads() {
  twin::synchronise();
  if (twin::block->met != blockDim.x) abort();  // a barrier in divergent code
}

static inline unsigned __ballot_sync(unsigned mask, bool vote) { return twin::exchange(mask, vote, 32); }
static inline void __syncwarp(unsigned mask) { twin::exchange(mask, 0, 32); }
template <class T> static T __shfl_sync(unsigned mask, T value, int source) {
  if (!(mask >> source & 1)) abort();
  return twin::exchange(mask, value, source);
}

static inline int __ffs(unsigned word) { return __builtin_ffs(word); }
static inline int __ffsll(twin::Word word) { return __builtin_ffsll(word); }
static inline int __popcll(twin::Word word) { return __builtin_popcountll(word); }
static inline int __clzll(twin::Word word) { return word ? __builtin_clzll(word) : 64; }
static inline unsigned __umulhi(unsigned a, unsigned b) { return (twin::Word)a * b >> 32; }

static inline int __dp4a(int a, int b, int c) {
  for (int i = 0; i < 32; i += 8) c = (unsigned)c + (signed char)(a >> i) * (signed char)(b >> i);
  return c;
}

static inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const twin::Word bytes = (twin::Word)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

template <class T> static T atomicAdd(T* at, T value) { return twin::replace<T>(at, *at + value); }
template <class T> static T atomicAnd(T* at, T value) { return twin::replace<T>(at, *at & value); }
template <class T> static T atomicOr(T* at, T value) { return twin::replace<T>(at, *at | value); }
template <class T> static T atomicXor(T* at, T value) { return twin::replace<T>(at, *at ^ value); }
template <class T> static T atomicExch(T* at, T value) { return twin::replace(at, value); }
template <class T> static T atomicMin(T* at, T value) { return twin::replace(at, value < *at ? value : *at); }
template <class T> static T atomicMax(T* at, T value) { return twin::replace(at, value > *at ? value : *at); }
template <class T> static T atomicCAS(T* at, T expected, T value) {
  return twin::replace(at, *at == expected ? value : *at);
}

#define TWIN_ENTRY                                                                         \
  extern "C" long launch(unsigned x, unsigned y, unsigned threads, long shared_bytes,      \
                         bool is_reversed, const char* bytes, long n) {                    \
    return twin::launch(run, {x, y, 1}, threads, shared_bytes, is_reversed, bytes, n);     \
  }
