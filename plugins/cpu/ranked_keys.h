// Sorts keys lazily, best first, and only as far as they are read.
#pragma once

#include <algorithm>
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

// The same interface for float64 keys, which are all sorted when the first is read.
class RankedWideKeys {
 public:
  std::vector<WideKey>& restart() {
    keys_.clear();
    is_sorted_ = false;
    return keys_;
  }

  size_t size() const { return keys_.size(); }

  WideKey ranked(size_t position) {
    if (!is_sorted_) std::sort(keys_.rbegin(), keys_.rend());
    is_sorted_ = true;
    return keys_[position];
  }

  WideKey unranked(size_t position) const { return keys_[position]; }

 private:
  std::vector<WideKey> keys_;
  bool is_sorted_ = false;
};

template <class Real>
using RankedKeysFor = std::conditional_t<std::is_same_v<Real, double>, RankedWideKeys, RankedKeys>;

}  // namespace nmsfuse::cpu
