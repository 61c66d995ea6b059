#pragma once

#include "core/effects.h"
#include "core/reach.h"
#include "cuda/collectives.cuh"

namespace nmsfuse::cuda {

// Measures pairs of candidates. Gives 0 for a pair that cannot affect each other.
class Pairs {
 public:
  NMSFUSE_DEVICE explicit Pairs(const Image& image)
      : recipe_(image.recipe), reacher_(recipe_, harmless_overlap(recipe_, image.iou)) {}

  template <class Shape>
  NMSFUSE_DEVICE float overlap_of(const Candidate<Shape>& a, const Candidate<Shape>& b) const {
    if (a.group != b.group) return 0;
    const bool costly = !kIsUpright<Shape> || recipe_.overlap == Overlap::kDiou;
    if (costly && !touch(reacher_(a.shape), reacher_(b.shape))) return 0;
    return overlap(recipe_, a.shape, b.shape);
  }

  template <class Shape>
  NMSFUSE_DEVICE void meet(Verdict& verdict, const Candidate<Shape>& by, int slot,
                           const Candidate<Shape>& candidate) const {
    if (recipe_.only_removes() && verdict.suppressed()) return;
    const float u = overlap_of(by, candidate);
    if (u > 0) verdict.add(recipe_, by, slot, candidate.shape, u);
  }

  // The verdict of those of the shelf, which is in rank order, that rank above the candidate.
  template <class Shape>
  NMSFUSE_DEVICE Verdict judge(const Candidate<Shape>* shelf, int count,
                               const Candidate<Shape>& candidate) const {
    Verdict verdict;
    for (int slot = 0; slot < count && shelf[slot].key > candidate.key; ++slot) {
      meet(verdict, shelf[slot], slot, candidate);
      if (recipe_.only_removes() && verdict.suppressed()) break;
    }
    return verdict;
  }

 private:
  const Recipe& recipe_;
  Reacher reacher_;
};

template <class Reduce>
NMSFUSE_DEVICE void add_up(Ballot& ballot, Reduce sum) {
#pragma unroll
  for (int side = 0; side < 4; ++side) {
    ballot.offsets[side] = sum(ballot.offsets[side]);
    ballot.weights[side] = sum(ballot.weights[side]);
  }
}

}  // namespace nmsfuse::cuda
