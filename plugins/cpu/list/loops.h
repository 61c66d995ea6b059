// Vector loops for plain lists. Only simd_loops.cpp includes this, and simd.h documents each loop.
#pragma once

#include "core/overlap.h"
#include "cpu/box_loops.h"

namespace nmsfuse::cpu {
namespace {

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

void locate(const Box* boxes, int count, const Grid& grid, uint16_t* cells) {
  for (int i = 0; i < count; ++i) cells[i] = static_cast<uint16_t>(grid.cell_of(boxes[i]));
}

NMSFUSE_FLATTEN uint32_t pack(BoxBlock& block, const float* scores, int count,
                              const BoxShrinker& shrinker, ShrunkBox& bounds) {
  Box boxes[kFanOut];
  memcpy(boxes, &block, sizeof(boxes));
  BoxBlock shrunk_boxes;
  float zeros[kFanOut];  // or NaN, for a box that is not finite
  const BoxShrinker shrink = shrinker;
  for (int i = 0; i < kFanOut; ++i) {
    const Box& raw = boxes[i];
    Box box;
    box.assign(raw.x1, raw.y1, raw.x2, raw.y2);
    zeros[i] = (raw.x1 * 0 + raw.y1 * 0) + (raw.x2 * 0 + raw.y2 * 0);
    block.set(i, box);
    shrunk_boxes.set(i, shrink(box));
  }
  const auto are_finite = [&](int i) { return load(zeros + i) == load(scores + i) * 0.0f; };
  const uint32_t lanes = first_lanes(count) & lanes_where(are_finite);
  bounds = {-largest(lanes, [&](int i) { return -load(shrunk_boxes.x1 + i); }),
            -largest(lanes, [&](int i) { return -load(shrunk_boxes.y1 + i); }),
            largest(lanes, [&](int i) { return load(shrunk_boxes.x2 + i); }),
            largest(lanes, [&](int i) { return load(shrunk_boxes.y2 + i); })};
  return lanes;
}

NMSFUSE_FLATTEN uint32_t overlapping(const BoxBlock& block, const Box& box, float limit) {
  static constexpr Recipe kPlain;
  const AxisAligned<Floats> a{box.x1, box.y1, box.x2, box.y2};
  return lanes_where([&](int i) {
    const AxisAligned<Floats> b = boxes_at(block, i);
    const Point<Floats> sides = shared_sides(kPlain, a, b);
    const Floats value = overlap_ratio(kPlain, sides.x * sides.y, area(kPlain, a), area(kPlain, b));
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
