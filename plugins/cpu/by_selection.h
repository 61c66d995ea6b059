// Soft-NMS and its kin. Scores only fall, so a candidate need not meet the boxes selected since
// its last turn until it is in front again.
#pragma once

#include <algorithm>

#include "cpu/candidates.h"

namespace nmsfuse::cpu {

template <class Shape>
class BySelection {
 public:
  // `shelf` is empty. Returns the number of detections written.
  int run(const Image& image, const CandidateStream& all, Shelf<Shape>& shelf) {
    select(image, all, shelf);
    if constexpr (kIsUpright<Shape>) {
      if (image.recipe.vote == Vote::kVariance) vote(image, all, shelf);
    }
    return shelf.size();
  }

 private:
  struct Waiting {
    Key standing;
    int met;  // how many of the selected boxes it has met
    int position;

    bool operator<(const Waiting& other) const { return standing < other.standing; }
  };

  void select(const Image& image, CandidateStream stream, Shelf<Shape>& shelf) {
    queue_.clear();
    pool_.clear();
    const auto enqueue = [&](int position, int met) {
      const Key key = standing(image, pool_[position]);
      if (key == kNoKey) return;
      queue_.push_back({key, met, position});
      std::push_heap(queue_.begin(), queue_.end());
    };
    Candidate<Shape> fresh;
    bool more = stream.next(fresh);
    while (shelf.size() < image.recipe.max_det && (more || !queue_.empty())) {
      if (more && (queue_.empty() || fresh.score >= pool_[queue_.front().position].score)) {
        pool_.push_back(fresh);
        if (meet(image, shelf, pool_.back(), 0, [](int, float) {})) {
          enqueue(static_cast<int>(pool_.size()) - 1, shelf.size());
        }
        more = stream.next(fresh);
        continue;
      }
      std::pop_heap(queue_.begin(), queue_.end());
      const Waiting front = queue_.back();
      queue_.pop_back();
      Candidate<Shape>& candidate = pool_[front.position];
      if (!meet(image, shelf, candidate, front.met, [](int, float) {})) continue;
      if (standing(image, candidate) != front.standing) {
        enqueue(front.position, shelf.size());
      } else {
        image.write(shelf.size(), id_of(candidate.key), candidate.score, candidate.shape);
        shelf.add(candidate);
      }
    }
  }

  // Applies the selected boxes from slot `first` on, in their order, while the candidate is live.
  // Calls `before(slot, overlap)` for each. Returns whether it is still live.
  template <class Before>
  bool meet(const Image& image, Shelf<Shape>& shelf, Candidate<Shape>& candidate, int first,
            Before before) {
    if (first == shelf.size()) return true;
    near_.clear();
    shelf.any_near(candidate, [&](int slot) {
      if (slot >= first) near_.push_back(slot);
      return false;
    });
    if (near_.size() > 1) std::sort(near_.begin(), near_.end());
    for (const int slot : near_) {
      if (shelf[slot].key == candidate.key) return false;
      const float u = overlap(image.recipe, shelf[slot].shape, candidate.shape);
      before(slot, u);
      if (!outlives(image, shelf[slot], candidate, u)) return false;
    }
    return true;
  }

  void vote(const Image& image, CandidateStream stream, Shelf<Box>& shelf) {
    ballots_.assign(shelf.size(), {});
    stream.allow_any_order();
    for (Candidate<Box> voter; stream.next(voter);) {
      if (standing(image, voter) == kNoKey) continue;
      meet(image, shelf, voter, 0, [&](int slot, float u) {
        ballots_[slot].add(image, shelf[slot], voter, u, voter.score, true);
      });
    }
    for (int slot = 0; slot < shelf.size(); ++slot) {
      image.write_box(slot, ballots_[slot].result(image, shelf[slot], shelf[slot].score));
    }
  }

  std::vector<Waiting> queue_;
  std::vector<Candidate<Shape>> pool_;
  std::vector<int> near_;
  std::vector<Ballot> ballots_;
};

}  // namespace nmsfuse::cpu
