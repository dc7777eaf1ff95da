// Runs a cube kernel under a random schedule, as an oracle that knows nothing of happens-before.
// Warps and lanes go at random speeds and stop at random accesses, and each TMA copy lands after a
// random delay. `schedules.py` rewrites the kernel's text to use this.
#pragma once
#include <functional>
#include <list>
#include <random>

namespace schedule {
struct Copy {
  std::function<void()> land;
  twin::Word due;
  unsigned thread, group;
  bool is_store;
};

static std::minstd_rand random;
static std::list<Copy> copies;
static twin::Word rounds;
static unsigned slowness[twin::MAX_THREADS], groups[twin::MAX_THREADS], jumpiness;
static bool has_lost_a_copy;

static unsigned one_of(std::initializer_list<unsigned> all) { return all.begin()[random() % all.size()]; }

static void maybe_stop() {
  if (random() % jumpiness == 0) twin::happened = true, twin::yield();
}

static void start(bool is_store, std::function<void()> land) {
  copies.push_back({land, rounds + one_of({0, 3, 100, 3000}), threadIdx.x, groups[threadIdx.x], is_store});
}

template <class Test> static void land_where(Test test) {
  copies.remove_if([&](Copy& copy) { return test(copy) && (copy.land(), true); });
}

static void commit() { ++groups[threadIdx.x]; }

template <int PENDING, bool> static void wait() {
  land_where([](Copy& x) { return x.is_store && x.thread == threadIdx.x && x.group + PENDING < groups[x.thread]; });
}

static void before_round() {
  if (rounds++ % 2000 == 0) {
    jumpiness = one_of({2, 50, 100000});
    for (unsigned thread = 0, warp = 1; thread < blockDim.x; ++thread) {
      if (thread % 32 == 0) warp = one_of({1, 1, 4, 30});
      slowness[thread] = warp * (random() % 16 ? 1 : 4);
    }
  }
  land_where([](Copy& copy) { return copy.due < rounds; });
  // A block whose shared memory is gone cannot finish its copies.
  twin::after_block = [] { has_lost_a_copy |= !copies.empty(), copies.clear(), rounds = 0; };
  twin::skips = [](unsigned thread) { return random() % slowness[thread] > 0; };
}
}  // namespace schedule

// Starts a schedule, and gives whether the one before lost a copy.
extern "C" bool reseed(unsigned seed) {
  const bool lost = schedule::has_lost_a_copy;
  schedule::random.seed(seed);
  schedule::has_lost_a_copy = false;
  twin::before_round = schedule::before_round;
  twin::most_blocks = 1;
  twin::least_idle_rounds = 5000;  // longer than any delay, so only a deadlock times out
  return lost;
}
