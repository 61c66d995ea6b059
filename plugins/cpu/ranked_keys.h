// Sorts keys lazily, best first, and only as far as they are read.
#pragma once

#include <vector>

#include "core/key.h"

namespace nmsfuse::cpu {

class RankedKeys {
 public:
  // Empties the list, and returns it to be filled.
  std::vector<Key>& restart() {
    keys_.clear();
    ends_.clear();
    sorted_ = 0;
    return keys_;
  }

  size_t size() const { return keys_.size(); }

  Key ranked(size_t position) {
    while (position >= sorted_) sort_more();
    return keys_[position];
  }

  // Positions that `ranked` has returned are in order. The others follow in any order.
  Key unranked(size_t position) const { return keys_[position]; }

 private:
  void sort_more();
  void bucket_sort(size_t end);

  std::vector<Key> keys_, scratch_;
  // After `sorted_` come unsorted runs, each better than the next. This is a stack of their ends.
  std::vector<size_t> ends_;
  size_t sorted_ = 0;
};

}  // namespace nmsfuse::cpu
