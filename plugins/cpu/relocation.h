// R-NMS: greedy NMS in which a kept box first moves to the mean of its live neighbours.
#pragma once

#include "cpu/candidates.h"

namespace nmsfuse::cpu {

class Relocation {
 public:
  // `kept` is empty. Returns the number of detections written.
  int run(const Image& image, const Simd& simd, CandidateStream stream, IndexedBoxes<Box>& kept) {
    const Recipe& recipe = image.recipe;
    // A proximity below p implies an IoU of at least 1 - p on each axis. Above 1 the boxes may be
    // disjoint, so the index cannot be used.
    candidates_.restart(image, simd, BoxShrinker(Recipe{}, 1 - recipe.proximity));
    CandidateStream all = stream;
    all.allow_any_order();
    for (Candidate<Box> next; all.next(next);) candidates_.add(next);

    for (Candidate<Box> top; kept.size() < recipe.max_det && stream.next(top);) {
      if (kept.suppresses(recipe, top)) continue;
      VoteSum vote_sum;
      const auto consider = [&](int slot) {
        const Candidate<Box>& other = candidates_[slot];
        if (other.key < top.key && other.group == top.group &&
            proximity(top.shape, other.shape) < recipe.proximity &&
            !kept.suppresses(recipe, other)) {
          vote_sum.add_neighbour(top.shape, other.shape);
        }
        return false;
      };
      if (recipe.proximity <= 1) {
        candidates_.any_near(top, consider);
      } else {
        for (int slot = 0; slot < candidates_.size(); ++slot) consider(slot);
      }
      top.shape = vote_sum.result(image, top, top.score);
      image.write(kept.size(), id_of(top.key), top.score, top.shape);
      kept.add(top);
    }
    return kept.size();
  }

 private:
  IndexedBoxes<Box> candidates_;
};

}  // namespace nmsfuse::cpu
