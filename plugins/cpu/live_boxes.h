// Boxes whose scores decay together, laid out for vector loops.
#pragma once

#include <algorithm>

#include "cpu/box_block.h"

namespace nmsfuse::cpu {

// A box is live while its score is above its floor. After that its score is zero.
struct LiveBoxes {
  // Each selection visits them all. Past this many, a search for its neighbours is faster.
  static constexpr int kMost = 1024;

  BoxBlock blocks[kMost / kFanOut];
  float scores[kMost], floors[kMost];
  int count;

  // Clears the spare lanes of the last block. The others are left for `set`.
  explicit LiveBoxes(int boxes) : count(boxes) {
    const int last = blocks_for(count) - 1;
    blocks[last] = {};
    std::fill_n(scores + last * kFanOut, kFanOut, 0.0f);
    std::fill_n(floors + last * kFanOut, kFanOut, 0.0f);
  }

  void set(int i, const Box& box, float score, float floor) {
    blocks[i / kFanOut].set(i % kFanOut, box);
    scores[i] = score, floors[i] = floor;
  }
};

}  // namespace nmsfuse::cpu
