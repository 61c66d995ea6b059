#pragma once

#include "core/effects.h"
#include "core/shrunk_box.h"
#include "cuda/collectives.cuh"

namespace nmsfuse::cuda {

// Computes overlaps of candidates. Two that cannot affect each other get an overlap of 0.
class Pairs {
 public:
  NMSFUSE_DEVICE explicit Pairs(const Image<float>& image)
      : recipe_(image.recipe), shrinker_(recipe_, no_effect_overlap(recipe_, image.iou)) {}

  template <class Shape>
  NMSFUSE_DEVICE float overlap_of(const Candidate<Shape>& a, const Candidate<Shape>& b) const {
    if (a.group != b.group) return 0;
    const bool costly = !kIsAxisAligned<Shape> || recipe_.overlap == Overlap::kDiou;
    if (costly && !touch(shrinker_(a.shape), shrinker_(b.shape))) return 0;
    return overlap(recipe_, a.shape, b.shape);
  }

  template <class Shape>
  NMSFUSE_DEVICE void apply_pair(SuppressionState<float>& state, const Candidate<Shape>& by,
                                 int slot, const Candidate<Shape>& candidate) const {
    if (recipe_.only_removes() && state.suppressed()) return;
    const float u = overlap_of(by, candidate);
    if (u > 0) state.add(recipe_, by, slot, candidate.shape, u);
  }

  // Applies the suppressors that rank above the candidate. The list is in rank order.
  template <class Shape>
  NMSFUSE_DEVICE SuppressionState<float> suppress(const Candidate<Shape>* suppressors, int count,
                                                  const Candidate<Shape>& candidate) const {
    SuppressionState<float> state;
    for (int slot = 0; slot < count && suppressors[slot].key > candidate.key; ++slot) {
      apply_pair(state, suppressors[slot], slot, candidate);
      if (recipe_.only_removes() && state.suppressed()) break;
    }
    return state;
  }

 private:
  const Recipe& recipe_;
  BoxShrinker shrinker_;
};

template <class Reduce>
NMSFUSE_DEVICE void add_up(VoteSum<float>& vote_sum, Reduce sum) {
#pragma unroll
  for (int side = 0; side < 4; ++side) {
    vote_sum.offsets[side] = sum(vote_sum.offsets[side]);
    vote_sum.weights[side] = sum(vote_sum.weights[side]);
  }
}

}  // namespace nmsfuse::cuda
