// Soft-NMS and Softer-NMS. A candidate's score is decayed lazily, when it reaches the top of the
// heap. That is exact because scores only fall, so a stale score is an upper bound.
#pragma once

#include <algorithm>

#include "cpu/candidates.h"

namespace nmsfuse::cpu {

template <class Shape>
class BySelection {
  using Real = RealOf<Shape>;

 public:
  // `selected` is empty. Returns the number of detections written.
  int run(const Image<Real>& image, const CandidateStream<Real>& all,
          IndexedBoxes<Shape>& selected) {
    select(image, all, selected);
    if constexpr (kIsAxisAligned<Shape>) {
      if (image.recipe.vote == Vote::kVariance) vote(image, all, selected);
    }
    return selected.size();
  }

 private:
  struct HeapEntry {
    KeyFor<Real> sort_key;
    int applied;  // how many of the selected boxes its score accounts for
    int position;

    bool operator<(const HeapEntry& other) const { return sort_key < other.sort_key; }
  };

  void select(const Image<Real>& image, CandidateStream<Real> stream,
              IndexedBoxes<Shape>& selected) {
    heap_.clear();
    pool_.clear();
    const auto push = [&](int position, int applied) {
      const KeyFor<Real> key = sort_key(image, pool_[position]);
      if (key == KeyFor<Real>{}) return;
      heap_.push_back({key, applied, position});
      std::push_heap(heap_.begin(), heap_.end());
    };
    Candidate<Shape> unvisited;
    bool more = stream.next(unvisited);
    while (selected.size() < image.recipe.max_det && (more || !heap_.empty())) {
      if (more && (heap_.empty() || unvisited.score >= pool_[heap_.front().position].score)) {
        pool_.push_back(unvisited);
        if (apply_selected(image, selected, pool_.back(), 0, [](int, Real) {})) {
          push(static_cast<int>(pool_.size()) - 1, selected.size());
        }
        more = stream.next(unvisited);
        continue;
      }
      std::pop_heap(heap_.begin(), heap_.end());
      const HeapEntry top = heap_.back();
      heap_.pop_back();
      Candidate<Shape>& candidate = pool_[top.position];
      if (!apply_selected(image, selected, candidate, top.applied, [](int, Real) {})) continue;
      if (sort_key(image, candidate) != top.sort_key) {
        push(top.position, selected.size());
      } else {
        image.write(selected.size(), id_of(candidate.key), candidate.score, candidate.shape);
        selected.add(candidate);
      }
    }
  }

  // Applies the selected boxes from slot `first` on, in order, and calls `before(slot, overlap)`
  // ahead of each. Stops and returns false once the candidate can no longer be selected.
  template <class Before>
  bool apply_selected(const Image<Real>& image, IndexedBoxes<Shape>& selected,
                      Candidate<Shape>& candidate, int first, Before before) {
    if (first == selected.size()) return true;
    near_.clear();
    selected.any_near(candidate, [&](int slot) {
      if (slot >= first) near_.push_back(slot);
      return false;
    });
    if (near_.size() > 1) std::sort(near_.begin(), near_.end());
    for (const int slot : near_) {
      if (selected[slot].key == candidate.key) return false;
      const Real u = overlap(image.recipe, selected[slot].shape, candidate.shape);
      before(slot, u);
      if (!survives(image, selected[slot], candidate, u)) return false;
    }
    return true;
  }

  void vote(const Image<Real>& image, CandidateStream<Real> stream, IndexedBoxes<Shape>& selected) {
    vote_sums_.assign(selected.size(), {});
    stream.allow_any_order();
    for (Candidate<Shape> voter; stream.next(voter);) {
      if (sort_key(image, voter) == KeyFor<Real>{}) continue;
      apply_selected(image, selected, voter, 0, [&](int slot, Real u) {
        vote_sums_[slot].add(image, selected[slot], voter, u, voter.score, true);
      });
    }
    for (int slot = 0; slot < selected.size(); ++slot) {
      image.write_box(slot, vote_sums_[slot].result(image, selected[slot], selected[slot].score));
    }
  }

  std::vector<HeapEntry> heap_;
  std::vector<Candidate<Shape>> pool_;
  std::vector<int> near_;
  std::vector<VoteSum<Real>> vote_sums_;
};

}  // namespace nmsfuse::cpu
