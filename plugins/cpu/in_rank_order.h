// The methods whose ranking is fixed: each candidate is judged by the suppressors before it.
#pragma once

#include <algorithm>

#include "cpu/candidates.h"

namespace nmsfuse::cpu {

template <class Shape>
class InRankOrder {
 public:
  // `shelf` is empty. Returns the number of detections written.
  int run(const Image& image, CandidateStream stream, Shelf<Shape>& shelf) {
    if (image.recipe.only_removes()) return remove(image, stream, shelf);
    ballots_.clear();
    best_.clear();
    judge_all(image, stream, shelf);
    return write_best(image, shelf);
  }

 private:
  struct Result {
    Key key;   // the final score and the id
    int slot;  // -1 for a box that suppresses nothing
    Shape shape;

    bool operator<(const Result& other) const { return key > other.key; }
  };
  struct Contact {
    int slot;
    float overlap;
  };

  static int remove(const Image& image, CandidateStream& stream, Shelf<Shape>& shelf) {
    const Recipe& recipe = image.recipe;
    int count = 0;
    for (Candidate<Shape> next; count < recipe.max_det && stream.next(next);) {
      const bool kept = !shelf.suppresses(recipe, next);
      if (kept) image.write(count++, id_of(next.key), next.score, next.shape);
      if (kept || recipe.suppressors == Suppressors::kBetter) shelf.add(next);
    }
    return count;
  }

  void judge_all(const Image& image, CandidateStream& stream, Shelf<Shape>& shelf) {
    const Recipe& recipe = image.recipe;
    const bool votes = recipe.vote != Vote::kNone;
    for (Candidate<Shape> next; stream.next(next);) {
      // Scores only fall, so once the worst result beats the next score, the results are final.
      const bool full = best_.size() == size_t(recipe.max_det);
      if (full && !votes && recipe.decays() && next.score < value_of(best_.front().key)) return;

      const Verdict verdict = judge(recipe, shelf, next);
      const float score = next.score * verdict.factor;
      if (votes) cast_votes(image, shelf, next, score, verdict);
      if (recipe.rank == Rank::kQuality && verdict.suppressed()) {
        shelf[verdict.first].score = greater(shelf[verdict.first].score, score);
      }
      if (recipe.keeps_order() && shelf.size() == recipe.max_det) {
        stream.allow_any_order();
        continue;
      }
      const bool acts = !verdict.suppressed() || recipe.suppressors == Suppressors::kBetter;
      if (recipe.decays() && score > image.floor_of(id_of(next.key))) {
        offer(recipe, {make_key(score, id_of(next.key)), acts ? shelf.size() : -1, next.shape});
      }
      if (!acts) continue;
      next.worst = verdict.worst;
      shelf.add(next);
      if (votes) ballots_.emplace_back();
    }
  }

  Verdict judge(const Recipe& recipe, Shelf<Shape>& shelf, const Candidate<Shape>& candidate) {
    Verdict verdict;
    contacts_.clear();
    shelf.any_near(candidate, [&](int slot) {
      const float u = overlap(recipe, shelf[slot].shape, candidate.shape);
      verdict.add(recipe, shelf[slot], slot, candidate.shape, u);
      if (recipe.vote != Vote::kNone) contacts_.push_back({slot, u});
      return false;
    });
    return verdict;
  }

  void cast_votes(const Image& image, Shelf<Shape>& shelf, const Candidate<Shape>& voter,
                  float score, const Verdict& verdict) {
    if constexpr (kIsUpright<Shape>) {
      for (const auto& [slot, u] : contacts_) {
        ballots_[slot].add(image, shelf[slot], voter, u, score, slot == verdict.first);
      }
    }
  }

  // `best_` is a heap of at most max_det results, with the worst in front.
  void offer(const Recipe& recipe, const Result& result) {
    if (best_.size() == size_t(recipe.max_det)) {
      if (result.key < best_.front().key) return;
      std::pop_heap(best_.begin(), best_.end());
      best_.pop_back();
    }
    best_.push_back(result);
    std::push_heap(best_.begin(), best_.end());
  }

  int write_best(const Image& image, Shelf<Shape>& shelf) {
    const Recipe& recipe = image.recipe;
    for (int slot = 0; !recipe.decays() && slot < shelf.size(); ++slot) {
      const Result kept{make_key(shelf[slot].score, id_of(shelf[slot].key)), slot,
                        shelf[slot].shape};
      recipe.keeps_order() ? best_.push_back(kept) : offer(recipe, kept);
    }
    if (!recipe.keeps_order()) std::sort(best_.begin(), best_.end());
    int count = 0;
    for (auto& [key, slot, shape] : best_) {
      if constexpr (kIsUpright<Shape>) {
        if (recipe.vote != Vote::kNone && slot >= 0) {
          shape = ballots_[slot].result(image, shelf[slot], value_of(key));
        }
      }
      image.write(count++, id_of(key), value_of(key), shape);
    }
    return count;
  }

  std::vector<Result> best_;
  std::vector<Ballot> ballots_;
  std::vector<Contact> contacts_;
};

}  // namespace nmsfuse::cpu
