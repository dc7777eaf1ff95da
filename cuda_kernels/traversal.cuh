// How a box's rows are found in a tensor, as `accel_emu/layout/traversal.py` defines it.
// All distances are bytes.
#pragma once
#include "loops.cuh"
#include "swizzle.cuh"

struct RowAxis {
  i64 size, stride, step;
  Divisor period;  // rows between two carries
};

// After `first` steps from `coordinate`, an axis carries and resumes at `reset`.
struct AxisStart {
  i64 coordinate, first, reset;
};

template <int RANK> struct Box {
  i64 staged, column;
  AxisStart starts[RANK];
};

template <int RANK> struct Traversal {
  i64 extent, pitch, origin;
  Swizzle swizzle;
  RowAxis axes[RANK];  // outermost first

  // Gives whether a row lies inside the tensor, and if so sets its offset.
  __device__ __forceinline__ bool locate(const Box<RANK>& box, Count steps, i64& offset) const {
    offset = 0;
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) {
      const AxisStart start = box.starts[a];
      i64 coordinate;
      if ((i64)steps < start.first) {
        coordinate = start.coordinate + (i64)steps * axes[a].step;
        steps = 0;
      } else {
        steps -= (Count)start.first;
        coordinate = start.reset + (i64)axes[a].period.take_remainder(steps) * axes[a].step;
        ++steps;
      }
      if (coordinate < 0 || coordinate >= axes[a].size) return false;
      offset += coordinate * axes[a].stride;
    }
    return true;
  }

  __device__ __forceinline__ i64 staged(Count row, Count byte) const {
    return swizzle.apply(origin + (i64)row * pitch + (i64)byte);
  }
};
