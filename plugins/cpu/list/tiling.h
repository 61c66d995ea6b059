// Sorts boxes so that neighbours in the order are close in position and size. Only speed depends on
// the order.
#pragma once

#include <vector>

#include "cpu/list/entries.h"

namespace nmsfuse::cpu {

class Tiler {
 public:
  // Writes `entries` into `sorted`. `scratch` is overwritten, and may be where the entries lie.
  void sort(const Simd& simd, const Entries& entries, const BoxShrinker& shrinker,
            EntryStore& sorted, EntryStore& scratch);

 private:
  // Entries that share a cell and are so many that they need another pass.
  struct Run {
    int first, size;
    bool backwards;
    bool samples_all;  // set when a grid from a sample failed to separate them
  };

  void bucket_sort(const Simd& simd, const Entries& entries, const BoxShrinker& shrinker,
                   const Run& run, EntryStore& sorted);

  std::vector<Run> runs_;
  std::vector<uint16_t> cells_;
  std::vector<int> starts_;
};

}  // namespace nmsfuse::cpu
