// The boxes of one node of a tree, laid out for vector loops.
#pragma once

#include "core/shapes.h"

namespace nmsfuse::cpu {

constexpr int kFanOut = 32;

struct alignas(64) BoxBlock {
  float x1[kFanOut], y1[kFanOut], x2[kFanOut], y2[kFanOut];

  NMSFUSE_INLINE Box operator[](int i) const { return {x1[i], y1[i], x2[i], y2[i]}; }

  NMSFUSE_INLINE void set(int i, const Box& box) {
    x1[i] = box.x1, y1[i] = box.y1, x2[i] = box.x2, y2[i] = box.y2;
  }
};

inline int blocks_for(int entries) { return entries / kFanOut + (entries % kFanOut != 0); }

}  // namespace nmsfuse::cpu
