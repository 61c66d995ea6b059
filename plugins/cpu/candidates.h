// The two containers that the CPU schedules share.
#pragma once

#include <vector>

#include "core/effects.h"
#include "cpu/class_rtrees.h"
#include "cpu/ranked_keys.h"

namespace nmsfuse::cpu {

// Decodes candidates as they are asked for, best first, up to top_k.
template <class Real>
class CandidateStream {
 public:
  CandidateStream(const Image<Real>& image, RankedKeysFor<Real>& keys)
      : image_(image), keys_(keys), left_(image.recipe.top_k ? image.recipe.top_k : kMaxScores) {}

  // Skips sorting the remaining candidates, unless top_k needs their order.
  void allow_any_order() { in_order_ = image_.recipe.top_k != 0; }

  template <class Shape>
  bool next(Candidate<Shape>& candidate) {
    while (left_ > 0 && position_ < keys_.size()) {
      const KeyFor<Real> key = in_order_ ? keys_.ranked(position_) : keys_.unranked(position_);
      ++position_;
      if (image_.load(key, candidate)) return --left_, true;
    }
    return false;
  }

 private:
  const Image<Real>& image_;
  RankedKeysFor<Real>& keys_;
  size_t position_ = 0;
  int left_;
  bool in_order_ = true;
};

// Candidates in numbered slots, with a spatial index to find the neighbours of a box.
template <class Shape>
class IndexedBoxes {
 public:
  void restart(int groups, const Simd& simd, const BoxShrinker& shrinker) {
    shrinker_ = shrinker;
    trees_.restart(simd, groups);
    slots_.clear();
  }

  int size() const { return static_cast<int>(slots_.size()); }
  Candidate<Shape>& operator[](int slot) { return slots_[slot]; }

  void add(const Candidate<Shape>& candidate) {
    trees_.insert(candidate.group, shrinker_(candidate.shape), size());
    slots_.push_back(candidate);
  }

  // Calls `visit(slot)` for each possible neighbour, in no set order, until it returns true.
  template <class Visit>
  bool any_near(const Candidate<Shape>& candidate, Visit&& visit) const {
    return trees_.any_touching(candidate.group, shrinker_(candidate.shape), visit);
  }

  bool suppresses(const Recipe& recipe, const Candidate<Shape>& candidate) const {
    return any_near(candidate, [&](int slot) {
      return overlap(recipe, slots_[slot].shape, candidate.shape) > slots_[slot].threshold;
    });
  }

 private:
  BoxShrinker shrinker_{Recipe{}, 0};
  ClassRTrees trees_;
  std::vector<Candidate<Shape>> slots_;
};

}  // namespace nmsfuse::cpu
