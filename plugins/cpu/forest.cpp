#include "cpu/forest.h"

#include <algorithm>

#include "core/overlap.h"

namespace nmsfuse::cpu {

Reach Forest::Node::bounds() const {
  Reach all = reaches[0];
  for (int i = 1; i < count; ++i) all = enclosing(all, reaches[i]);
  return all;
}

void Forest::Node::append(const Reach& reach, int child) {
  reaches.set(count, reach);
  children[count++] = child;
}

int Forest::new_node(bool is_leaf) {
  if (used_ == nodes_.size()) nodes_.emplace_back();
  nodes_[used_].count = 0;
  nodes_[used_].is_leaf = is_leaf;
  return static_cast<int>(used_++);
}

// Halves a full child along the coordinate that varies most. Taking all four, and not only the
// centre, parts large boxes from small ones.
void Forest::split_child(int parent, int entry) {
  const int first = nodes_[parent].children[entry];
  const Node full = nodes_[first];
  const int second = new_node(full.is_leaf);

  const float* widest = full.reaches.x1;
  float widest_spread = 0;
  for (const float* values : {full.reaches.x1, full.reaches.y1, full.reaches.x2, full.reaches.y2}) {
    float low = values[0], high = values[0];
    for (int i = 1; i < kFanOut; ++i) low = lesser(low, values[i]), high = greater(high, values[i]);
    if (high - low > widest_spread) widest_spread = high - low, widest = values;
  }
  nodes_[first].count = 0;
  for (int i = 0; i < kFanOut; ++i) {
    int place = 0;
    for (int j = 0; j < kFanOut; ++j) {
      place += (widest[j] < widest[i]) | ((widest[j] == widest[i]) & (j < i));
    }
    nodes_[place < kFanOut / 2 ? first : second].append(full.reaches[i], full.children[i]);
  }
  nodes_[parent].reaches.set(entry, nodes_[first].bounds());
  nodes_[parent].append(nodes_[second].bounds(), second);
}

// Full nodes are split on the way down, so a parent always has room.
void Forest::insert(int group, const Reach& reach, int item) {
  int& root = roots_[group];
  if (root == kNone) root = new_node(true);
  if (nodes_[root].count == kFanOut) {
    const int above = new_node(false);
    nodes_[above].append(reach, root);
    split_child(above, 0);
    root = above;
  }
  int position = root;
  while (!nodes_[position].is_leaf) {
    const auto closest = [&] {
      return simd_->closest(nodes_[position].reaches, nodes_[position].count, reach);
    };
    int entry = closest();
    if (nodes_[nodes_[position].children[entry]].count == kFanOut) {
      split_child(position, entry);
      // The best child may now be another full one. Either half has room.
      const int again = closest();
      if (again == nodes_[position].count - 1) entry = again;
    }
    Node& node = nodes_[position];
    node.reaches.set(entry, enclosing(node.reaches[entry], reach));
    position = node.children[entry];
  }
  nodes_[position].append(reach, item);
}

}  // namespace nmsfuse::cpu
