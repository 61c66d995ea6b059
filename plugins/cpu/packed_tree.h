// An R-tree that is built at once over entries in spatial order, and then only loses them.
#pragma once

#include <vector>

#include "core/overlap.h"
#include "cpu/bits.h"
#include "cpu/entries.h"

namespace nmsfuse::cpu {

class PackedTree {
 public:
  // Each block of `store` becomes a leaf. Entries that are not finite are left out.
  void build(const Simd& simd, EntryStore& store, int size, const Reacher& reacher) {
    simd_ = &simd;
    const int leaves = leaves_ = blocks_for(size);
    if (live_.size() < size_t(leaves)) live_.resize(leaves);
    int nodes = 0;
    top_ = -1;
    for (int children = leaves; top_ < 0 || children > 1; nodes += children) {
      first_node_[++top_] = nodes;
      children = blocks_for(children);
    }
    focus_ = kNowhere;
    if (nodes_.size() < size_t(nodes)) nodes_.resize(nodes);
    for (int i = 0; i < nodes; ++i) nodes_[i].live = 0;
    for (int leaf = 0; leaf < leaves; ++leaf) {
      Reach bounds;
      live_[leaf] = simd.pack(store.blocks()[leaf], store.scores() + leaf * kFanOut,
                              lesser(size - leaf * kFanOut, kFanOut), reacher, bounds);
      if (live_[leaf]) enter(leaf, bounds);
    }
  }

  uint32_t live(int leaf) const { return live_[leaf]; }

  void remove(int leaf, uint32_t lanes) {
    live_[leaf] &= ~lanes;
    nodes_[leaf / kFanOut].live &= ~(uint32_t{live_[leaf] == 0} << leaf % kFanOut);
  }

  // Gathers the neighbours of a leaf's parent, so that searches there skip the upper levels.
  void focus_on(int leaf) {
    const int parent = leaf / kFanOut;
    if (top_ < 2 || !nodes_[parent].live) return;
    focus_ = bounds_of_parent(parent);
    int count = 0;
    const auto gather = [&](int neighbour) {
      near_.set(count % kFanOut, bounds_of_parent(neighbour));
      near_nodes_[count++ % kFanOut] = neighbour;
    };
    search<1>(top_, 0, focus_, gather);
    if (count > kFanOut) focus_ = kNowhere;
    near_lanes_ = first_lanes(lesser(count, kFanOut));
  }

  // Calls `visit(leaf)` for each leaf that may hold a live entry whose reach touches `reach`.
  template <class Visit>
  void each_near(const Reach& reach, Visit&& visit) const {
    if (leaves_ == 1) return visit(0);
    const bool in_focus = focus_.x1 <= reach.x1 && reach.x2 <= focus_.x2 && focus_.y1 <= reach.y1 &&
                          reach.y2 <= focus_.y2;
    if (!in_focus) return search<0>(top_, 0, reach, visit);
    for (uint32_t bits = simd_->touching(near_, reach) & near_lanes_; bits; bits &= bits - 1) {
      search<0>(0, near_nodes_[lowest_bit(bits)], reach, visit);
    }
  }

 private:
  static constexpr int kMostLevels = 6;
  static constexpr Reach kNowhere{INFINITY, INFINITY, -INFINITY, -INFINITY};

  struct Node {
    BoxBlock bounds;
    uint32_t live;
  };

  void enter(int child, const Reach& reach) {
    for (int level = 0; level <= top_; ++level, child /= kFanOut) {
      Node& node = nodes_[first_node_[level] + child / kFanOut];
      const int lane = child % kFanOut;
      node.bounds.set(lane, node.live >> lane & 1 ? enclosing(node.bounds[lane], reach) : reach);
      node.live |= 1u << lane;
    }
  }

  Reach bounds_of_parent(int parent) const {
    return nodes_[first_node_[1] + parent / kFanOut].bounds[parent % kFanOut];
  }

  // Visits the children of the nodes at level `kLast`.
  template <int kLast, class Visit>
  void search(int level, int position, const Reach& reach, Visit& visit) const {
    const Node& node = nodes_[first_node_[level] + position];
    for (uint32_t bits = simd_->touching(node.bounds, reach) & node.live; bits; bits &= bits - 1) {
      const int child = position * kFanOut + lowest_bit(bits);
      level == kLast ? visit(child) : search<kLast>(level - 1, child, reach, visit);
    }
  }

  const Simd* simd_ = nullptr;
  std::vector<uint32_t> live_;
  std::vector<Node> nodes_;  // the leaves' parents, then theirs, up to the root
  int first_node_[kMostLevels] = {};
  int leaves_ = 0, top_ = 0;

  Reach focus_ = kNowhere;
  BoxBlock near_{};
  int near_nodes_[kFanOut] = {};
  uint32_t near_lanes_ = 0;
};

}  // namespace nmsfuse::cpu
