// What overlapping does to a score or to a box.
#pragma once

#include <climits>
#include <type_traits>

#include "core/exponential.h"
#include "core/image.h"
#include "core/overlap.h"

namespace nmsfuse {

template <class Shape>
constexpr bool kIsUpright = std::is_same_v<Shape, Box>;

// What `by` multiplies the score of a box by, at overlap `u`.
template <class Shape>
NMSFUSE_INLINE float decay_factor(const Recipe& recipe, const Candidate<Shape>& by,
                                  [[maybe_unused]] const Shape& shape, float u) {
  const bool linear = recipe.decay == Decay::kLinear;
  if (u <= (linear || recipe.adaptive ? by.threshold : 0)) return 1;
  const float factor = linear ? 1 - u : falling_exp(-(u * u) / recipe.sigma);
  if constexpr (kIsUpright<Shape>) {
    if (recipe.penalty == Penalty::kDistance) {
      return lesser(factor + greater(distance_term(recipe, by.shape, shape), 0.0f), 1.0f);
    }
  }
  return factor;
}

// Matrix NMS's decay, which forgives as much as the suppressor is overlapped itself.
NMSFUSE_INLINE float matrix_factor(const Recipe& recipe, float own_worst, float u) {
  if (u <= own_worst) return 1;
  if (recipe.decay == Decay::kLinear) return (1 - u) / (1 - own_worst);
  return expf((own_worst * own_worst - u * u) / recipe.sigma);
}

// What the suppressors that rank above a candidate do to it, gathered in any order.
struct Verdict {
  int first = INT_MAX;  // the slot of the best one that suppresses it
  float factor = 1;
  float worst = 0;

  NMSFUSE_INLINE bool suppressed() const { return first != INT_MAX; }

  template <class Shape>
  NMSFUSE_INLINE void add(const Recipe& recipe, const Candidate<Shape>& by, int slot,
                          const Shape& shape, float u) {
    if (u > by.threshold) first = lesser(first, slot);
    if (recipe.penalty == Penalty::kMatrix) {
      factor = lesser(factor, matrix_factor(recipe, by.worst, u));
      worst = greater(worst, u);
    } else if (recipe.decays()) {
      factor *= decay_factor(recipe, by, shape, u);
    }
  }
};

// Applies a selected box to a live one. Returns whether that stays live.
template <class Shape>
NMSFUSE_INLINE bool outlives(const Image& image, const Candidate<Shape>& selected,
                             Candidate<Shape>& other, float u) {
  if (!image.recipe.decays()) return u <= selected.threshold;
  other.score *= decay_factor(image.recipe, selected, other.shape, u);
  return other.score > image.floor_of(id_of(other.key));
}

// Where a live candidate stands for the next selection, or kNoKey if it cannot be selected.
template <class Shape>
NMSFUSE_INLINE Key standing(const Image& image, const Candidate<Shape>& candidate) {
  if (!image.recipe.decays()) return candidate.key;
  const int id = id_of(candidate.key);
  return candidate.score > image.floor_of(id) ? make_key(candidate.score, id) : kNoKey;
}

// The votes for one box. It sums offsets, so that a box with no voters stays exactly in place.
struct Ballot {
  float offsets[4] = {};
  float weights[4] = {};

  // `score` is the voter's after any decay. `is_first`: no better box suppresses the voter.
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
