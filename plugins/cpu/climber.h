// Greedy NMS with no sort by score. A live box that no better live one overlaps is kept, whatever
// happens elsewhere, and all that it overlaps is removed. To find such a box, climb from any box to
// the best that overlaps it, and so on. Each kept box removes just one step of the climb, so there
// are at most three searches for each, and the boxes can be taken in spatial order.
#pragma once

#include <type_traits>
#include <vector>

#include "core/key.h"
#include "core/list.h"
#include "core/overlap.h"
#include "cpu/packed_tree.h"
#include "cpu/tiling.h"

namespace nmsfuse::cpu {

struct Contact {
  int leaf;
  uint32_t lanes;
};

struct ClimbBuffers {
  EntryStore sorted, spare;
  Tiler tiler;
  PackedTree tree;
  std::vector<int> climb;
  std::vector<Contact> contacts;
};

template <class Real>
float finite_float(Real value) {
  return static_cast<float>(clamped<Real>(value, -FLT_MAX, FLT_MAX));
}

// The tree holds upright float boxes as they are, and a vector loop decides their overlaps. Of
// other shapes it holds the reaches, and each pair that touches is decided on its own.
template <template <class> class Shape, class Real>
class Climber {
 public:
  Climber(const BoxList& list, const Simd& simd, ClimbBuffers& buffers)
      : list_(list),
        simd_(simd),
        buffers_(buffers),
        sorted_(buffers.sorted),
        tree_(buffers.tree),
        limit_(static_cast<Real>(list.iou)),
        reacher_(Recipe{}, static_cast<float>(list.iou)),
        entry_reacher_(kIsPlain ? reacher_ : Reacher(Recipe{}, 0)) {
    if (kIsRotated) turned_.resize(list.size);
  }

  // Adds the kept boxes' keys to `kept`. `members` are positions in the list; null means all.
  void run(const int* members, int count, std::vector<Key>& kept) {
    const Entries entries = entries_of(members, count);
    // Groups of one are common. Entries with ids of their own are known to be finite.
    if (entries.size == 1 && entries.ids) {
      return kept.push_back(make_key(*entries.scores, *entries.ids));
    }
    buffers_.tiler.sort(simd_, entries, entry_reacher_, sorted_, buffers_.spare);
    tree_.build(simd_, sorted_, entries.size, entry_reacher_);
    const int leaves = blocks_for(entries.size);
    if (buffers_.contacts.size() < size_t(leaves)) buffers_.contacts.resize(leaves);
    for (int leaf = 0; leaf < leaves; ++leaf) {
      if (leaf + kLookAhead < leaves) sorted_.prefetch_block(leaf + kLookAhead);
      if (leaf % kFanOut == 0) tree_.focus_on(leaf);
      while (tree_.live(leaf)) {
        const int first = leaf * kFanOut;
        climb_from(first + simd_.best_lane(sorted_.scores() + first, tree_.live(leaf)), kept);
      }
    }
  }

 private:
  // In leaves. Searches reach into the next row of the grid, which is seldom farther on.
  static constexpr int kLookAhead = 384;
  static constexpr bool kIsPlain = std::is_same_v<Shape<Real>, Box>;
  static constexpr bool kIsRotated = std::is_same_v<Shape<Real>, Rotated<Real>>;

  Entries entries_of(const int* members, int count) {
    const Matrix &boxes = list_.boxes, &scores = list_.scores;
    if (kIsPlain && !members && boxes.row_stride == 4 && boxes.column_stride == 1 &&
        scores.row_stride == 1 && !scores.is_double) {
      return {static_cast<const Box*>(boxes.data), scores.row<float>(0), nullptr, count};
    }
    EntryStore& store = buffers_.spare;
    store.make_room(count);
    int size = 0;
    for (int i = 0; i < count; ++i) {
      const int id = members ? members[i] : i;
      const double score = list_.score(id);
      Shape<Real> shape;
      if (!list_.read(id, shape) || !is_finite(score)) continue;
      if constexpr (kIsRotated) turned_[id] = shape;
      if constexpr (kIsPlain) {
        store.boxes()[size] = shape;
      } else {
        const Reach reach = reacher_(shape);
        store.boxes()[size] = {finite_float(reach.x1), finite_float(reach.y1),
                               finite_float(reach.x2), finite_float(reach.y2)};
      }
      store.scores()[size] = finite_float(score);
      store.ids()[size++] = id;
    }
    return store.first(size);
  }

  void climb_from(int top, std::vector<Key>& kept) {
    std::vector<int>& below = buffers_.climb;
    below.clear();
    while (true) {
      const int best = best_overlapping(top);
      if (best != top) {
        below.push_back(top);
        top = best;
        continue;
      }
      keep(top, kept);
      // That removed the step below it and no other, which would have climbed straight to it.
      if (below.size() < 2) return;
      below.pop_back();
      top = below.back();
      below.pop_back();
    }
  }

  // The best of a live entry and those that overlap it. Notes their leaves in `contacts`.
  int best_overlapping(int entry) {
    const Box box = sorted_.blocks()[entry / kFanOut][entry % kFanOut];
    const Shape<Real> shape = shape_of(entry);
    Contact* contact = buffers_.contacts.data();
    int best = entry;
    if (list_.can_be_suppressed(shape)) {
      tree_.each_near(entry_reacher_(box), [&](int leaf) {
        const BoxBlock& block = sorted_.blocks()[leaf];
        const float* scores = sorted_.scores() + leaf * kFanOut;
        uint32_t lanes = kIsPlain ? simd_.overlapping(block, box, static_cast<float>(limit_))
                                  : simd_.touching(block, box);
        lanes &= tree_.live(leaf) & ~(uint32_t{leaf == entry / kFanOut} << entry % kFanOut);
        *contact++ = {leaf, lanes};
        for (lanes &= simd_.at_least(scores, sorted_.scores()[best]); lanes; lanes &= lanes - 1) {
          const int rival = leaf * kFanOut + lowest_bit(lanes);
          if (is_better(rival, best) && (kIsPlain || suppresses(shape_of(rival), shape))) {
            best = rival;
          }
        }
      });
    }
    contacts_end_ = contact;
    return best;
  }

  // `entry` is the one that was searched for last.
  void keep(int entry, std::vector<Key>& kept) {
    kept.push_back(make_key(sorted_.scores()[entry], sorted_.ids()[entry]));
    tree_.remove(entry / kFanOut, 1u << entry % kFanOut);
    const Shape<Real> shape = shape_of(entry);
    for (const Contact* contact = buffers_.contacts.data(); contact != contacts_end_; ++contact) {
      uint32_t beaten = contact->lanes;
      for (uint32_t lanes = kIsPlain ? 0 : beaten; lanes; lanes &= lanes - 1) {
        const int lane = lowest_bit(lanes);
        beaten ^= uint32_t{!suppresses(shape, shape_of(contact->leaf * kFanOut + lane))} << lane;
      }
      tree_.remove(contact->leaf, beaten);
    }
  }

  bool suppresses(const Shape<Real>& better, const Shape<Real>& worse) const {
    return overlap(Recipe{}, better, worse) > limit_;
  }

  bool is_better(int a, int b) const {
    const float* scores = sorted_.scores();
    if (scores[a] != scores[b]) return scores[a] > scores[b];
    return list_.ranks_above(sorted_.ids()[a], sorted_.ids()[b]);
  }

  Shape<Real> shape_of(int entry) const {
    if constexpr (kIsPlain) return sorted_.blocks()[entry / kFanOut][entry % kFanOut];
    if constexpr (kIsRotated) return turned_[sorted_.ids()[entry]];
    Shape<Real> shape;
    list_.read(sorted_.ids()[entry], shape);
    return shape;
  }

  const BoxList& list_;
  const Simd& simd_;
  ClimbBuffers& buffers_;
  EntryStore& sorted_;
  PackedTree& tree_;
  const Real limit_;
  const Reacher reacher_, entry_reacher_;
  std::vector<Shape<Real>> turned_;  // by id, to take each sine once
  const Contact* contacts_end_ = nullptr;
};

}  // namespace nmsfuse::cpu
