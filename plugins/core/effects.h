// The effects of an overlap: suppression, score decay and box voting.
#pragma once

#include <climits>
#include <type_traits>

#include "core/exponential.h"
#include "core/image.h"
#include "core/overlap.h"

namespace nmsfuse {

template <class Shape>
constexpr bool kIsAxisAligned = std::is_same_v<Shape, AxisAligned<RealOf<Shape>>>;

// Returns the factor by which the suppressor `by` decays the score of a box at overlap `u`.
template <class Shape, class Real>
NMSFUSE_INLINE Real decay_factor(const Recipe& recipe, const Candidate<Shape>& by,
                                 [[maybe_unused]] const Shape& shape, Real u) {
  const bool linear = recipe.decay == Decay::kLinear;
  if (u <= (linear || recipe.adaptive ? by.threshold : 0)) return 1;
  const Real factor = linear ? 1 - u : exp_nonpositive(-(u * u) / as<Real>(recipe.sigma));
  if constexpr (kIsAxisAligned<Shape>) {
    if (recipe.penalty == Penalty::kDistance) {
      return min(factor + max(distance_term(recipe, by.shape, shape), Real{0}), Real{1});
    }
  }
  return factor;
}

// Matrix NMS weakens the decay by the suppressor's own largest overlap with a better box.
template <class Real>
NMSFUSE_INLINE Real matrix_factor(const Recipe& recipe, Real own_max_overlap, Real u) {
  if (u <= own_max_overlap) return 1;
  if (recipe.decay == Decay::kLinear) return (1 - u) / (1 - own_max_overlap);
  return std::exp((own_max_overlap * own_max_overlap - u * u) / as<Real>(recipe.sigma));
}

// The combined effect of better boxes on one candidate. They may be added in any order.
template <class Real>
struct SuppressionState {
  int first = INT_MAX;  // the slot of the best box that suppresses the candidate
  Real factor = 1;
  Real max_overlap = 0;

  NMSFUSE_INLINE bool suppressed() const { return first != INT_MAX; }

  template <class Shape>
  NMSFUSE_INLINE void add(const Recipe& recipe, const Candidate<Shape>& by, int slot,
                          const Shape& shape, Real u) {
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
template <class Shape, class Real>
NMSFUSE_INLINE bool survives(const Image<Real>& image, const Candidate<Shape>& selected,
                             Candidate<Shape>& other, Real u) {
  if (!image.recipe.decays()) return u <= selected.threshold;
  other.score *= decay_factor(image.recipe, selected, other.shape, u);
  return other.score > image.min_score_of(id_of(other.key));
}

// Returns the key that orders the next selection, or kNoKey if the score has decayed too far.
template <class Shape, class Real>
NMSFUSE_INLINE KeyFor<Real> sort_key(const Image<Real>& image, const Candidate<Shape>& candidate) {
  if (!image.recipe.decays()) return candidate.key;
  const int id = id_of(candidate.key);
  return candidate.score > image.min_score_of(id) ? make_key(candidate.score, id) : KeyFor<Real>{};
}

// The box-voting sum of one box. It sums offsets, so a box with no voters stays exactly in place.
template <class Real>
struct VoteSum {
  Real offsets[4] = {};
  Real weights[4] = {};

  // `score` is the voter's after any decay. `is_first` says that `owner` is the best box that
  // suppresses the voter.
  NMSFUSE_INLINE void add(const Image<Real>& image, const Candidate<AxisAligned<Real>>& owner,
                          const Candidate<AxisAligned<Real>>& voter, Real u, Real score,
                          bool is_first) {
    const Recipe& recipe = image.recipe;
    if (u <= (as<Real>(recipe.vote_iou) < 0 ? owner.threshold : as<Real>(recipe.vote_iou))) return;
    if (recipe.vote == Vote::kWeightedFirst && !is_first) return;
    const bool by_variance = recipe.vote == Vote::kVariance;
    const Real weight =
        by_variance ? std::exp(-square(1 - u) / as<Real>(recipe.vote_sigma)) : score * u;
    add_weighted(owner.shape, voter.shape, [&](int side) {
      return by_variance ? weight / image.variance(id_of(voter.key), side) : weight;
    });
  }

  NMSFUSE_INLINE void add_neighbour(const AxisAligned<Real>& owner,
                                    const AxisAligned<Real>& neighbour) {
    add_weighted(owner, neighbour, [](int) { return Real{1}; });
  }

  NMSFUSE_INLINE AxisAligned<Real> result(const Image<Real>& image,
                                          const Candidate<AxisAligned<Real>>& owner,
                                          Real score) const {
    const Recipe& recipe = image.recipe;
    const auto shift = [&](int side) {
      const Real own = recipe.vote == Vote::kVariance ? 1 / image.variance(id_of(owner.key), side)
                       : recipe.vote == Vote::kRelocation ? static_cast<Real>(recipe.include_top)
                                                          : score;
      return ratio(offsets[side], own + weights[side]);
    };
    const AxisAligned<Real>& box = owner.shape;
    return {box.x1 + shift(0), box.y1 + shift(1), box.x2 + shift(2), box.y2 + shift(3)};
  }

 private:
  template <class Weight>
  NMSFUSE_INLINE void add_weighted(const AxisAligned<Real>& owner, const AxisAligned<Real>& voter,
                                   Weight weight_of) {
    const auto add_side = [&](int side, Real offset) {
      const Real weight = weight_of(side);
      offsets[side] += weight * offset, weights[side] += weight;
    };
    add_side(0, voter.x1 - owner.x1), add_side(1, voter.y1 - owner.y1);
    add_side(2, voter.x2 - owner.x2), add_side(3, voter.y2 - owner.y2);
  }
};

}  // namespace nmsfuse
