// Keys from the best down, sorted only as far as they are asked for.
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

  // Every position that was asked of `ranked` is in order; the others follow in any order.
  Key unranked(size_t position) const { return keys_[position]; }

 private:
  void sort_more();
  void spread(size_t end);

  std::vector<Key> keys_, spare_;
  // Past `sorted_` lie runs, each better than the next. This is a stack of where they end.
  std::vector<size_t> ends_;
  size_t sorted_ = 0;
};

}  // namespace nmsfuse::cpu
