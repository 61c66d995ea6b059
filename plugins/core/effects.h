// The effects of an overlap: suppression, score decay and box voting.
#pragma once

#include <climits>
#include <type_traits>

#include "core/exponential.h"
#include "core/image.h"
#include "core/overlap.h"

namespace nmsfuse {

template <class Shape>
constexpr bool kIsAxisAligned = std::is_same_v<Shape, Box>;

// Returns the factor by which the suppressor `by` decays the score of a box at overlap `u`.
template <class Shape>
NMSFUSE_INLINE float decay_factor(const Recipe& recipe, const Candidate<Shape>& by,
                                  [[maybe_unused]] const Shape& shape, float u) {
  const bool linear = recipe.decay == Decay::kLinear;
  if (u <= (linear || recipe.adaptive ? by.threshold : 0)) return 1;
  const float factor = linear ? 1 - u : exp_nonpositive(-(u * u) / recipe.sigma);
  if constexpr (kIsAxisAligned<Shape>) {
    if (recipe.penalty == Penalty::kDistance) {
      return min(factor + max(distance_term(recipe, by.shape, shape), 0.0f), 1.0f);
    }
  }
  return factor;
}

// Matrix NMS weakens the decay by the suppressor's own largest overlap with a better box.
NMSFUSE_INLINE float matrix_factor(const Recipe& recipe, float own_max_overlap, float u) {
  if (u <= own_max_overlap) return 1;
  if (recipe.decay == Decay::kLinear) return (1 - u) / (1 - own_max_overlap);
  return expf((own_max_overlap * own_max_overlap - u * u) / recipe.sigma);
}

// The combined effect of better boxes on one candidate. They may be added in any order.
struct SuppressionState {
  int first = INT_MAX;  // the slot of the best box that suppresses the candidate
  float factor = 1;
  float max_overlap = 0;

  NMSFUSE_INLINE bool suppressed() const { return first != INT_MAX; }

  template <class Shape>
  NMSFUSE_INLINE void add(const Recipe& recipe, const Candidate<Shape>& by, int slot,
                          const Shape& shape, float u) {
    if (u > by.threshold) first = min(first, slot);
    if (recipe.penalty == Penalty::kMatrix) {
      factor = min(factor, matrix_factor(recipe, by.max_overlap, u));
      max_overlap = max(max_overlap, u);
    } else if (recipe.decays()) {
      factor *= decay_factor(recipe, by, shape, u);
    }
  }
};

// Decays or suppresses `other` by a selected box. Returns whether it can still be selected.
template <class Shape>
NMSFUSE_INLINE bool survives(const Image& image, const Candidate<Shape>& selected,
                             Candidate<Shape>& other, float u) {
  if (!image.recipe.decays()) return u <= selected.threshold;
  other.score *= decay_factor(image.recipe, selected, other.shape, u);
  return other.score > image.min_score_of(id_of(other.key));
}

// Returns the key that orders the next selection, or kNoKey if the score has decayed too far.
template <class Shape>
NMSFUSE_INLINE Key sort_key(const Image& image, const Candidate<Shape>& candidate) {
  if (!image.recipe.decays()) return candidate.key;
  const int id = id_of(candidate.key);
  return candidate.score > image.min_score_of(id) ? make_key(candidate.score, id) : kNoKey;
}

// The box-voting sum of one box. It sums offsets, so a box with no voters stays exactly in place.
struct VoteSum {
  float offsets[4] = {};
  float weights[4] = {};

  // `score` is the voter's after any decay. `is_first` says that `owner` is the best box that
  // suppresses the voter.
  NMSFUSE_INLINE void add(const Image& image, const Candidate<Box>& owner,
                          const Candidate<Box>& voter, float u, float score, bool is_first) {
    const Recipe& recipe = image.recipe;
    if (u <= (recipe.vote_iou < 0 ? owner.threshold : recipe.vote_iou)) return;
    if (recipe.vote == Vote::kWeightedFirst && !is_first) return;
    const bool by_variance = recipe.vote == Vote::kVariance;
    const float weight = by_variance ? expf(-square(1 - u) / recipe.vote_sigma) : score * u;
    add_weighted(owner.shape, voter.shape, [&](int side) {
      return by_variance ? weight / image.variance(id_of(voter.key), side) : weight;
    });
  }

  NMSFUSE_INLINE void add_neighbour(const Box& owner, const Box& neighbour) {
    add_weighted(owner, neighbour, [](int) { return 1.0f; });
  }

  NMSFUSE_INLINE Box result(const Image& image, const Candidate<Box>& owner, float score) const {
    const Recipe& recipe = image.recipe;
    const auto shift = [&](int side) {
      const float own = recipe.vote == Vote::kVariance ? 1 / image.variance(id_of(owner.key), side)
                        : recipe.vote == Vote::kRelocation ? static_cast<float>(recipe.include_top)
                                                           : score;
      return ratio(offsets[side], own + weights[side]);
    };
    const Box& box = owner.shape;
    return {box.x1 + shift(0), box.y1 + shift(1), box.x2 + shift(2), box.y2 + shift(3)};
  }

 private:
  template <class Weight>
  NMSFUSE_INLINE void add_weighted(const Box& owner, const Box& voter, Weight weight_of) {
    const auto add_side = [&](int side, float offset) {
      const float weight = weight_of(side);
      offsets[side] += weight * offset, weights[side] += weight;
    };
    add_side(0, voter.x1 - owner.x1), add_side(1, voter.y1 - owner.y1);
    add_side(2, voter.x2 - owner.x2), add_side(3, voter.y2 - owner.y2);
  }
};

}  // namespace nmsfuse
