// Orders boxes so that those close in the order are close in place and size. Only speed depends
// on the order.
#pragma once

#include <vector>

#include "cpu/entries.h"

namespace nmsfuse::cpu {

class Tiler {
 public:
  // Writes `entries` into `sorted`. `spare` is overwritten, and may be where the entries lie.
  void sort(const Simd& simd, const Entries& entries, const Reacher& reacher, EntryStore& sorted,
            EntryStore& spare);

 private:
  // Entries that share a cell, and are too many to leave in any order.
  struct Run {
    int first, size;
    bool backwards;
    bool thorough;  // a sample did not show how they differ
  };

  void spread(const Simd& simd, const Entries& entries, const Reacher& reacher, const Run& run,
              EntryStore& sorted);

  std::vector<Run> runs_;
  std::vector<uint16_t> cells_;
  std::vector<int> starts_;
};

}  // namespace nmsfuse::cpu
