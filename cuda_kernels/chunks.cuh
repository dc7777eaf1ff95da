// A piece of a box's row, as it lies in the tensor: whole, cut short by the row's end, or outside.
#pragma once
#include "lanes.cuh"
#include "traversal.cuh"

template <class Item, int COUNT> struct TensorChunk {
  typedef Lanes<Item, COUNT> Values;
  static constexpr int BYTES = sizeof(Values);

  u8* address;
  int items;  // how many lie inside the tensor

  template <int RANK>
  static __device__ __forceinline__ TensorChunk find(u8* tensor, const Traversal<RANK>& traversal,
                                                     const Box<RANK>& box, Count row, Count byte) {
    const i64 column = box.column + (i64)byte;
    const i64 left = (traversal.extent - column) / (i64)sizeof(Item);
    i64 offset;
    const bool inside = traversal.locate(box, row, offset) && column >= 0 && left > 0;
    return {tensor + (inside ? offset + column : 0), inside ? (int)(left < COUNT ? left : COUNT) : 0};
  }

  __device__ __forceinline__ Values read(Item fill) const {
    if (items == COUNT) return load<Values, BYTES>(address);
    Values values;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) values.at[i] = i < items ? ((const Item*)address)[i] : fill;
    return values;
  }

  __device__ __forceinline__ void write(const Values& values) const {
    if (items == COUNT) return store<BYTES>(address, values);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if (i < items) ((Item*)address)[i] = values.at[i];
    }
  }
};
