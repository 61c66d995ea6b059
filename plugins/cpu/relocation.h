// R-NMS: greedy NMS in which a kept box first moves to the mean of its live neighbours.
#pragma once

#include "cpu/candidates.h"

namespace nmsfuse::cpu {

class Relocation {
 public:
  // `kept` is empty. Returns the number of detections written.
  int run(const Image& image, const Simd& simd, CandidateStream stream, Shelf<Box>& kept) {
    const Recipe& recipe = image.recipe;
    // Proximity p means an IoU of at least 1 - p on each axis. Past 1 it promises nothing.
    everyone_.restart(image, simd, Reacher(Recipe{}, 1 - recipe.proximity));
    CandidateStream all = stream;
    all.allow_any_order();
    for (Candidate<Box> next; all.next(next);) everyone_.add(next);

    for (Candidate<Box> top; kept.size() < recipe.max_det && stream.next(top);) {
      if (kept.suppresses(recipe, top)) continue;
      Ballot ballot;
      const auto consider = [&](int slot) {
        const Candidate<Box>& other = everyone_[slot];
        if (other.key < top.key && other.group == top.group &&
            proximity(top.shape, other.shape) < recipe.proximity &&
            !kept.suppresses(recipe, other)) {
          ballot.add_neighbour(top.shape, other.shape);
        }
        return false;
      };
      if (recipe.proximity <= 1) {
        everyone_.any_near(top, consider);
      } else {
        for (int slot = 0; slot < everyone_.size(); ++slot) consider(slot);
      }
      top.shape = ballot.result(image, top, top.score);
      image.write(kept.size(), id_of(top.key), top.score, top.shape);
      kept.add(top);
    }
    return kept.size();
  }

 private:
  Shelf<Box> everyone_;
};

}  // namespace nmsfuse::cpu
