// The boxes of a list, as the spatial index takes them.
#pragma once

#include <vector>

#include "cpu/bits.h"
#include "cpu/simd.h"

namespace nmsfuse::cpu {

struct Entries {
  const Box* boxes;
  const float* scores;
  const int* ids;  // null: each entry's own position
  int size;
};

// Storage for entries, in whole blocks. It only grows.
class EntryStore {
 public:
  void reserve(int size) {
    const size_t blocks = blocks_for(size);
    if (blocks <= blocks_.size()) return;
    *this = {};
    blocks_.resize(blocks), scores_.resize(blocks * kFanOut), ids_.resize(blocks * kFanOut);
  }

  // These are two views of the same memory. It holds consecutive boxes until Simd::pack transposes
  // each block.
  Box* boxes() { return reinterpret_cast<Box*>(blocks_.data()); }
  BoxBlock* blocks() { return blocks_.data(); }

  float* scores() { return scores_.data(); }
  int* ids() { return ids_.data(); }
  Entries first(int size) { return {boxes(), scores(), ids(), size}; }

  NMSFUSE_INLINE void prefetch_block(int block) const {
    for (size_t byte = 0; byte < sizeof(BoxBlock); byte += 64) prefetch(&blocks_[block], byte);
    for (int lane = 0; lane < kFanOut; lane += 16) {
      prefetch(&scores_[block * kFanOut + lane]), prefetch(&ids_[block * kFanOut + lane]);
    }
  }

  size_t capacity() const { return ids_.size(); }

 private:
  std::vector<BoxBlock> blocks_;
  std::vector<float> scores_;
  std::vector<int> ids_;
};

}  // namespace nmsfuse::cpu
