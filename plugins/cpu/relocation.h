// R-NMS: greedy NMS in which a kept box first moves to the mean of its live neighbours.
#pragma once

#include "cpu/candidates.h"

namespace nmsfuse::cpu {

template <class Real>
class Relocation {
  using Shape = AxisAligned<Real>;

 public:
  // `kept` is empty. Returns the number of detections written.
  int run(const Image<Real>& image, const Simd& simd, CandidateStream<Real> stream,
          IndexedBoxes<Shape>& kept) {
    const Recipe& recipe = image.recipe;
    // A proximity below p implies an IoU of at least 1 - p on each axis. Above 1 the boxes may be
    // disjoint, so the index cannot be used.
    candidates_.restart(image.groups(), simd,
                        BoxShrinker(Recipe{}, 1 - as<float>(recipe.proximity)));
    CandidateStream<Real> all = stream;
    all.allow_any_order();
    for (Candidate<Shape> next; all.next(next);) candidates_.add(next);

    for (Candidate<Shape> top; kept.size() < recipe.max_det && stream.next(top);) {
      if (kept.suppresses(recipe, top)) continue;
      VoteSum<Real> vote_sum;
      const auto consider = [&](int slot) {
        const Candidate<Shape>& other = candidates_[slot];
        if (other.key < top.key && other.group == top.group &&
            proximity(top.shape, other.shape) < as<Real>(recipe.proximity) &&
            !kept.suppresses(recipe, other)) {
          vote_sum.add_neighbour(top.shape, other.shape);
        }
        return false;
      };
      if (as<Real>(recipe.proximity) <= 1) {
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
  IndexedBoxes<Shape> candidates_;
};

}  // namespace nmsfuse::cpu
