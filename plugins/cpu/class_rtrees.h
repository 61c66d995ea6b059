// One R-tree of shrunk boxes for each class or class group, so that a box is compared only with its
// neighbours. A small tree is a single leaf, which one vector loop searches. A large one stays
// balanced whatever the order of insertion.
#pragma once

#include <vector>

#include "cpu/bits.h"
#include "cpu/simd.h"

namespace nmsfuse::cpu {

class ClassRTrees {
 public:
  void restart(const Simd& simd, size_t groups) {
    simd_ = &simd;
    roots_.assign(groups, kNone);
    used_ = 0;
  }

  void insert(int group, const ShrunkBox& shrunk, int item);

  // Calls `visit(item)` for each entry that touches `shrunk`, until it returns true.
  // Returns whether it did.
  template <class Visit>
  bool any_touching(int group, const ShrunkBox& shrunk, Visit&& visit) const {
    return roots_[group] != kNone && search(roots_[group], shrunk, visit);
  }

 private:
  static constexpr int kNone = -1;

  struct TreeNode {
    BoxBlock shrunk_boxes;
    int children[kFanOut];  // nodes, or a leaf's items
    int count;
    bool is_leaf;

    ShrunkBox bounds() const;
    void append(const ShrunkBox& shrunk, int child);
  };

  template <class Visit>
  bool search(int position, const ShrunkBox& shrunk, Visit& visit) const {
    const TreeNode& node = nodes_[position];
    const uint32_t in_use = first_lanes(node.count);
    for (uint64_t bits = simd_->touching(node.shrunk_boxes, shrunk) & in_use; bits;
         bits &= bits - 1) {
      const int child = node.children[lowest_bit(bits)];
      if (node.is_leaf ? visit(child) : search(child, shrunk, visit)) return true;
    }
    return false;
  }

  int new_node(bool is_leaf);
  void split_child(int parent, int entry);

  const Simd* simd_ = nullptr;
  std::vector<int> roots_;
  std::vector<TreeNode> nodes_;  // kept between images; the first `used_` are in use
  size_t used_ = 0;
};

}  // namespace nmsfuse::cpu
