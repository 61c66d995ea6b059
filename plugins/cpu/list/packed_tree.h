// An R-tree that is bulk-loaded from entries in spatial order. After that, entries are only
// removed.
#pragma once

#include <vector>

#include "core/overlap.h"
#include "cpu/bits.h"
#include "cpu/list/entries.h"

namespace nmsfuse::cpu {

class PackedTree {
 public:
  // Each block of `store` becomes a leaf. Entries that are not finite are left out.
  void build(const Simd& simd, EntryStore& store, int size, const BoxShrinker& shrinker) {
    simd_ = &simd;
    const int leaves = leaves_ = blocks_for(size);
    if (live_.size() < size_t(leaves)) live_.resize(leaves);
    int nodes = 0;
    top_ = -1;
    for (int children = leaves; top_ < 0 || children > 1; nodes += children) {
      first_node_[++top_] = nodes;
      children = blocks_for(children);
    }
    cached_bounds_ = kEmpty;
    if (nodes_.size() < size_t(nodes)) nodes_.resize(nodes);
    for (int i = 0; i < nodes; ++i) nodes_[i].live = 0;
    for (int leaf = 0; leaf < leaves; ++leaf) {
      ShrunkBox bounds;
      live_[leaf] = simd.pack(store.blocks()[leaf], store.scores() + leaf * kFanOut,
                              min(size - leaf * kFanOut, kFanOut), shrinker, bounds);
      if (live_[leaf]) insert(leaf, bounds);
    }
  }

  uint32_t live(int leaf) const { return live_[leaf]; }

  void remove(int leaf, uint32_t lanes) {
    live_[leaf] &= ~lanes;
    nodes_[leaf / kFanOut].live &= ~(uint32_t{live_[leaf] == 0} << leaf % kFanOut);
  }

  // Caches the neighbours of a leaf's parent, so that searches there skip the upper levels.
  void cache_neighbours_of(int leaf) {
    const int parent = leaf / kFanOut;
    if (top_ < 2 || !nodes_[parent].live) return;
    cached_bounds_ = bounds_of_parent(parent);
    int count = 0;
    const auto gather = [&](int neighbour) {
      near_.set(count % kFanOut, bounds_of_parent(neighbour));
      near_nodes_[count++ % kFanOut] = neighbour;
    };
    search<1>(top_, 0, cached_bounds_, gather);
    if (count > kFanOut) cached_bounds_ = kEmpty;
    near_lanes_ = first_lanes(min(count, kFanOut));
  }

  // Calls `visit(leaf)` for each leaf that may hold a live entry touching `shrunk`.
  template <class Visit>
  void each_near(const ShrunkBox& shrunk, Visit&& visit) const {
    if (leaves_ == 1) return visit(0);
    const bool is_cached = cached_bounds_.x1 <= shrunk.x1 && shrunk.x2 <= cached_bounds_.x2 &&
                           cached_bounds_.y1 <= shrunk.y1 && shrunk.y2 <= cached_bounds_.y2;
    if (!is_cached) return search<0>(top_, 0, shrunk, visit);
    for (uint32_t bits = simd_->touching(near_, shrunk) & near_lanes_; bits; bits &= bits - 1) {
      search<0>(0, near_nodes_[lowest_bit(bits)], shrunk, visit);
    }
  }

 private:
  static constexpr int kMostLevels = 6;
  static constexpr ShrunkBox kEmpty{INFINITY, INFINITY, -INFINITY, -INFINITY};

  struct TreeNode {
    BoxBlock bounds;
    uint32_t live;
  };

  void insert(int child, const ShrunkBox& shrunk) {
    for (int level = 0; level <= top_; ++level, child /= kFanOut) {
      TreeNode& node = nodes_[first_node_[level] + child / kFanOut];
      const int lane = child % kFanOut;
      node.bounds.set(lane, node.live >> lane & 1 ? enclosing(node.bounds[lane], shrunk) : shrunk);
      node.live |= 1u << lane;
    }
  }

  ShrunkBox bounds_of_parent(int parent) const {
    return nodes_[first_node_[1] + parent / kFanOut].bounds[parent % kFanOut];
  }

  // Visits the children of the nodes at level `kLast`.
  template <int kLast, class Visit>
  void search(int level, int position, const ShrunkBox& shrunk, Visit& visit) const {
    const TreeNode& node = nodes_[first_node_[level] + position];
    for (uint32_t bits = simd_->touching(node.bounds, shrunk) & node.live; bits; bits &= bits - 1) {
      const int child = position * kFanOut + lowest_bit(bits);
      level == kLast ? visit(child) : search<kLast>(level - 1, child, shrunk, visit);
    }
  }

  const Simd* simd_ = nullptr;
  std::vector<uint32_t> live_;
  std::vector<TreeNode> nodes_;  // the leaves' parents, then theirs, up to the root
  int first_node_[kMostLevels] = {};
  int leaves_ = 0, top_ = 0;

  ShrunkBox cached_bounds_ = kEmpty;
  BoxBlock near_{};
  int near_nodes_[kFanOut] = {};
  uint32_t near_lanes_ = 0;
};

}  // namespace nmsfuse::cpu
