// Vector loops over boxes. Only simd_loops.cpp includes this, and simd.h documents each loop.
#pragma once

#include "cpu/score_loops.h"
#include "cpu/simd.h"

namespace nmsfuse::cpu {
namespace {

NMSFUSE_INLINE AxisAligned<Floats> boxes_at(const BoxBlock& block, int i) {
  return {load(block.x1 + i), load(block.y1 + i), load(block.x2 + i), load(block.y2 + i)};
}

// Returns a bit for each lane of a block. `test(i)` gives the mask of the vector at lane i.
template <class Test>
NMSFUSE_INLINE uint32_t lanes_where(Test test) {
  uint64_t bits = 0;
  for (int i = 0; i < kFanOut; i += kLanes) bits |= test(i).mask() << i;
  return static_cast<uint32_t>(bits);
}

NMSFUSE_FLATTEN uint32_t touching(const BoxBlock& block, const ShrunkBox& shrunk) {
  return lanes_where([&](int i) {
    const auto [x1, y1, x2, y2] = boxes_at(block, i);
    return (x1 <= shrunk.x2) & (x2 >= shrunk.x1) & (y1 <= shrunk.y2) & (y2 >= shrunk.y1);
  });
}

int closest(const BoxBlock& block, int count, const ShrunkBox& shrunk) {
  // The entry whose perimeter grows least wins. If several do not grow, the smallest does.
  float merit[kFanOut];
  const Floats none(0.0f);
  for (int i = 0; i < kFanOut; i += kLanes) {
    const auto [x1, y1, x2, y2] = boxes_at(block, i);
    const Floats growth = xsimd::max(x1 - shrunk.x1, none) + xsimd::max(shrunk.x2 - x2, none) +
                          xsimd::max(y1 - shrunk.y1, none) + xsimd::max(shrunk.y2 - y2, none);
    (((x1 - x2) + (y1 - y2)) * 0.01f - growth).store_unaligned(merit + i);
  }
  return max(best_of_row(merit, count, -INFINITY), 0);
}

}  // namespace
}  // namespace nmsfuse::cpu
