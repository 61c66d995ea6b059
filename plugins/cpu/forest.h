// An R-tree of reaches for each group, so that a box meets only its neighbours. A few entries
// make one leaf, which is a plain vector loop; any number stay balanced, in any order of arrival.
#pragma once

#include <vector>

#include "cpu/bits.h"
#include "cpu/simd.h"

namespace nmsfuse::cpu {

class Forest {
 public:
  void restart(const Simd& simd, size_t groups) {
    simd_ = &simd;
    roots_.assign(groups, kNone);
    used_ = 0;
  }

  void insert(int group, const Reach& reach, int item);

  // Calls `visit(item)` for each entry that touches `reach`, until it returns true.
  // Returns whether it did.
  template <class Visit>
  bool any_touching(int group, const Reach& reach, Visit&& visit) const {
    return roots_[group] != kNone && search(roots_[group], reach, visit);
  }

 private:
  static constexpr int kNone = -1;

  struct Node {
    BoxBlock reaches;
    int children[kFanOut];  // nodes, or a leaf's items
    int count;
    bool is_leaf;

    Reach bounds() const;
    void append(const Reach& reach, int child);
  };

  template <class Visit>
  bool search(int position, const Reach& reach, Visit& visit) const {
    const Node& node = nodes_[position];
    const uint32_t in_use = first_lanes(node.count);
    for (uint64_t bits = simd_->touching(node.reaches, reach) & in_use; bits; bits &= bits - 1) {
      const int child = node.children[lowest_bit(bits)];
      if (node.is_leaf ? visit(child) : search(child, reach, visit)) return true;
    }
    return false;
  }

  int new_node(bool is_leaf);
  void split_child(int parent, int entry);

  const Simd* simd_ = nullptr;
  std::vector<int> roots_;
  std::vector<Node> nodes_;  // kept between images; the first `used_` are in use
  size_t used_ = 0;
};

}  // namespace nmsfuse::cpu
