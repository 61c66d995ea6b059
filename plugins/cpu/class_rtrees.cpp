#include "cpu/class_rtrees.h"

#include <algorithm>

#include "core/overlap.h"

namespace nmsfuse::cpu {

ShrunkBox ClassRTrees::TreeNode::bounds() const {
  ShrunkBox all = shrunk_boxes[0];
  for (int i = 1; i < count; ++i) all = enclosing(all, shrunk_boxes[i]);
  return all;
}

void ClassRTrees::TreeNode::append(const ShrunkBox& shrunk, int child) {
  shrunk_boxes.set(count, shrunk);
  children[count++] = child;
}

int ClassRTrees::new_node(bool is_leaf) {
  if (used_ == nodes_.size()) nodes_.emplace_back();
  nodes_[used_].count = 0;
  nodes_[used_].is_leaf = is_leaf;
  return static_cast<int>(used_++);
}

// Splits a full child in half along the coordinate that varies most. Considering all four
// coordinates, and not only the centre, also separates large boxes from small ones.
void ClassRTrees::split_child(int parent, int entry) {
  const int first = nodes_[parent].children[entry];
  const TreeNode full = nodes_[first];
  const int second = new_node(full.is_leaf);

  const float* widest = full.shrunk_boxes.x1;
  float widest_spread = 0;
  for (const float* values :
       {full.shrunk_boxes.x1, full.shrunk_boxes.y1, full.shrunk_boxes.x2, full.shrunk_boxes.y2}) {
    float low = values[0], high = values[0];
    for (int i = 1; i < kFanOut; ++i) low = min(low, values[i]), high = max(high, values[i]);
    if (high - low > widest_spread) widest_spread = high - low, widest = values;
  }
  nodes_[first].count = 0;
  for (int i = 0; i < kFanOut; ++i) {
    int place = 0;
    for (int j = 0; j < kFanOut; ++j) {
      place += (widest[j] < widest[i]) | ((widest[j] == widest[i]) & (j < i));
    }
    nodes_[place < kFanOut / 2 ? first : second].append(full.shrunk_boxes[i], full.children[i]);
  }
  nodes_[parent].shrunk_boxes.set(entry, nodes_[first].bounds());
  nodes_[parent].append(nodes_[second].bounds(), second);
}

// Full nodes are split on the way down, so a parent always has room.
void ClassRTrees::insert(int group, const ShrunkBox& shrunk, int item) {
  int& root = roots_[group];
  if (root == kNone) root = new_node(true);
  if (nodes_[root].count == kFanOut) {
    const int above = new_node(false);
    nodes_[above].append(shrunk, root);
    split_child(above, 0);
    root = above;
  }
  int position = root;
  while (!nodes_[position].is_leaf) {
    const auto closest = [&] {
      return simd_->closest(nodes_[position].shrunk_boxes, nodes_[position].count, shrunk);
    };
    int entry = closest();
    if (nodes_[nodes_[position].children[entry]].count == kFanOut) {
      split_child(position, entry);
      // The best child may now be another full one. Either half has room.
      const int again = closest();
      if (again == nodes_[position].count - 1) entry = again;
    }
    TreeNode& node = nodes_[position];
    node.shrunk_boxes.set(entry, enclosing(node.shrunk_boxes[entry], shrunk));
    position = node.children[entry];
  }
  nodes_[position].append(shrunk, item);
}

}  // namespace nmsfuse::cpu
