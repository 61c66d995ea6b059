// Vector loops over boxes. Only for simd_loops.cpp; simd.h says what each does.
#pragma once

#include "core/overlap.h"
#include "cpu/score_loops.h"
#include "cpu/simd.h"

namespace nmsfuse::cpu {
namespace {

NMSFUSE_INLINE Upright<Floats> boxes_at(const BoxBlock& block, int i) {
  return {load(block.x1 + i), load(block.y1 + i), load(block.x2 + i), load(block.y2 + i)};
}

// A bit for each of a block's lanes, from `test(first lane of a vector)`.
template <class Test>
NMSFUSE_INLINE uint32_t lanes_where(Test test) {
  uint64_t bits = 0;
  for (int i = 0; i < kFanOut; i += kLanes) bits |= test(i).mask() << i;
  return static_cast<uint32_t>(bits);
}

// The largest of a block's values in `lanes`.
template <class Values>
NMSFUSE_INLINE float largest(uint32_t lanes, Values values) {
  Floats top(-INFINITY);
  for (int i = 0; i < kFanOut; i += kLanes) {
    const auto counts = Floats::batch_bool_type::from_mask(lanes >> i & first_lanes(kLanes));
    top = xsimd::select(counts, xsimd::max(top, values(i)), top);
  }
  return xsimd::reduce_max(top);
}

NMSFUSE_FLATTEN uint32_t touching(const BoxBlock& block, const Reach& reach) {
  return lanes_where([&](int i) {
    const auto [x1, y1, x2, y2] = boxes_at(block, i);
    return (x1 <= reach.x2) & (x2 >= reach.x1) & (y1 <= reach.y2) & (y2 >= reach.y1);
  });
}

int closest(const BoxBlock& block, int count, const Reach& reach) {
  // Growth of the perimeter; of several entries that hold the reach already, the smallest.
  float merit[kFanOut];
  const Floats none(0.0f);
  for (int i = 0; i < kFanOut; i += kLanes) {
    const auto [x1, y1, x2, y2] = boxes_at(block, i);
    const Floats growth = xsimd::max(x1 - reach.x1, none) + xsimd::max(reach.x2 - x2, none) +
                          xsimd::max(y1 - reach.y1, none) + xsimd::max(reach.y2 - y2, none);
    (((x1 - x2) + (y1 - y2)) * 0.01f - growth).store_unaligned(merit + i);
  }
  return greater(best_of_row(merit, count, -INFINITY), 0);
}

void locate(const Box* boxes, int count, const Grid& grid, uint16_t* cells) {
  for (int i = 0; i < count; ++i) cells[i] = static_cast<uint16_t>(grid.cell_of(boxes[i]));
}

NMSFUSE_FLATTEN uint32_t pack(BoxBlock& block, const float* scores, int count,
                              const Reacher& reacher, Reach& bounds) {
  Box boxes[kFanOut];
  memcpy(boxes, &block, sizeof(boxes));
  BoxBlock reaches;
  float zeros[kFanOut];  // or NaN, for a box that is not finite
  const Reacher reach_of = reacher;
  for (int i = 0; i < kFanOut; ++i) {
    const Box& raw = boxes[i];
    Box box;
    box.assign(raw.x1, raw.y1, raw.x2, raw.y2);
    zeros[i] = (raw.x1 * 0 + raw.y1 * 0) + (raw.x2 * 0 + raw.y2 * 0);
    block.set(i, box);
    reaches.set(i, reach_of(box));
  }
  const auto are_finite = [&](int i) { return load(zeros + i) == load(scores + i) * 0.0f; };
  const uint32_t lanes = first_lanes(count) & lanes_where(are_finite);
  bounds = {-largest(lanes, [&](int i) { return -load(reaches.x1 + i); }),
            -largest(lanes, [&](int i) { return -load(reaches.y1 + i); }),
            largest(lanes, [&](int i) { return load(reaches.x2 + i); }),
            largest(lanes, [&](int i) { return load(reaches.y2 + i); })};
  return lanes;
}

NMSFUSE_FLATTEN uint32_t overlapping(const BoxBlock& block, const Box& box, float limit) {
  static constexpr Recipe kPlain;
  const Upright<Floats> a{box.x1, box.y1, box.x2, box.y2};
  return lanes_where([&](int i) {
    const Upright<Floats> b = boxes_at(block, i);
    const Point<Floats> sides = shared_sides(kPlain, a, b);
    const Floats value = share(kPlain, sides.x * sides.y, area(kPlain, a), area(kPlain, b));
    return (sides.x > 0.0f) & (value > limit);
  });
}

uint32_t at_least(const float* scores, float least) {
  return lanes_where([&](int i) { return load(scores + i) >= least; });
}

int best_lane(const float* scores, uint32_t lanes) {
  const float best = largest(lanes, [&](int i) { return load(scores + i); });
  return lowest_bit(lanes & at_least(scores, best));
}

}  // namespace
}  // namespace nmsfuse::cpu
