// The methods whose ranking is fixed. Each candidate is compared with the suppressors above it.
#pragma once

#include <algorithm>

#include "cpu/candidates.h"

namespace nmsfuse::cpu {

template <class Shape>
class InRankOrder {
  using Real = RealOf<Shape>;

 public:
  // `suppressors` is empty. Returns the number of detections written.
  int run(const Image<Real>& image, CandidateStream<Real> stream,
          IndexedBoxes<Shape>& suppressors) {
    if (image.recipe.only_removes()) return remove(image, stream, suppressors);
    vote_sums_.clear();
    best_.clear();
    suppress_all(image, stream, suppressors);
    return write_best(image, suppressors);
  }

 private:
  struct Result {
    KeyFor<Real> key;  // the final score and the id
    int slot;          // -1 for a box that suppresses nothing
    Shape shape;

    bool operator<(const Result& other) const { return key > other.key; }
  };
  struct Neighbour {
    int slot;
    Real overlap;
  };

  static int remove(const Image<Real>& image, CandidateStream<Real>& stream,
                    IndexedBoxes<Shape>& suppressors) {
    const Recipe& recipe = image.recipe;
    int count = 0;
    for (Candidate<Shape> next; count < recipe.max_det && stream.next(next);) {
      const bool kept = !suppressors.suppresses(recipe, next);
      if (kept) image.write(count++, id_of(next.key), next.score, next.shape);
      if (kept || recipe.suppressors == Suppressors::kBetter) suppressors.add(next);
    }
    return count;
  }

  void suppress_all(const Image<Real>& image, CandidateStream<Real>& stream,
                    IndexedBoxes<Shape>& suppressors) {
    const Recipe& recipe = image.recipe;
    const bool votes = recipe.vote != Vote::kNone;
    for (Candidate<Shape> next; stream.next(next);) {
      // Scores only fall, so once the worst result beats the next score, the results are final.
      const bool full = best_.size() == size_t(recipe.max_det);
      if (full && !votes && recipe.decays() && next.score < value_of(best_.front().key)) return;

      const SuppressionState<Real> state = suppress(recipe, suppressors, next);
      const Real score = next.score * state.factor;
      if (votes) cast_votes(image, suppressors, next, score, state);
      if (recipe.rank == Rank::kQuality && state.suppressed()) {
        suppressors[state.first].score = max(suppressors[state.first].score, score);
      }
      if (recipe.keeps_order() && suppressors.size() == recipe.max_det) {
        stream.allow_any_order();
        continue;
      }
      const bool suppresses = !state.suppressed() || recipe.suppressors == Suppressors::kBetter;
      if (recipe.decays() && score > image.min_score_of(id_of(next.key))) {
        add_result(recipe, {make_key(score, id_of(next.key)), suppresses ? suppressors.size() : -1,
                            next.shape});
      }
      if (!suppresses) continue;
      next.max_overlap = state.max_overlap;
      suppressors.add(next);
      if (votes) vote_sums_.emplace_back();
    }
  }

  SuppressionState<Real> suppress(const Recipe& recipe, IndexedBoxes<Shape>& suppressors,
                                  const Candidate<Shape>& candidate) {
    SuppressionState<Real> state;
    neighbours_.clear();
    suppressors.any_near(candidate, [&](int slot) {
      const Real u = overlap(recipe, suppressors[slot].shape, candidate.shape);
      state.add(recipe, suppressors[slot], slot, candidate.shape, u);
      if (recipe.vote != Vote::kNone) neighbours_.push_back({slot, u});
      return false;
    });
    return state;
  }

  void cast_votes(const Image<Real>& image, IndexedBoxes<Shape>& suppressors,
                  const Candidate<Shape>& voter, Real score, const SuppressionState<Real>& state) {
    if constexpr (kIsAxisAligned<Shape>) {
      for (const auto& [slot, u] : neighbours_) {
        vote_sums_[slot].add(image, suppressors[slot], voter, u, score, slot == state.first);
      }
    }
  }

  // `best_` is a heap of at most max_det results, with the worst on top.
  void add_result(const Recipe& recipe, const Result& result) {
    if (best_.size() == size_t(recipe.max_det)) {
      if (result.key < best_.front().key) return;
      std::pop_heap(best_.begin(), best_.end());
      best_.pop_back();
    }
    best_.push_back(result);
    std::push_heap(best_.begin(), best_.end());
  }

  int write_best(const Image<Real>& image, IndexedBoxes<Shape>& suppressors) {
    const Recipe& recipe = image.recipe;
    for (int slot = 0; !recipe.decays() && slot < suppressors.size(); ++slot) {
      const Result kept{make_key(suppressors[slot].score, id_of(suppressors[slot].key)), slot,
                        suppressors[slot].shape};
      recipe.keeps_order() ? best_.push_back(kept) : add_result(recipe, kept);
    }
    if (!recipe.keeps_order()) std::sort(best_.begin(), best_.end());
    int count = 0;
    for (auto& [key, slot, shape] : best_) {
      if constexpr (kIsAxisAligned<Shape>) {
        if (recipe.vote != Vote::kNone && slot >= 0) {
          shape = vote_sums_[slot].result(image, suppressors[slot], value_of(key));
        }
      }
      image.write(count++, id_of(key), value_of(key), shape);
    }
    return count;
  }

  std::vector<Result> best_;
  std::vector<VoteSum<Real>> vote_sums_;
  std::vector<Neighbour> neighbours_;
};

}  // namespace nmsfuse::cpu
