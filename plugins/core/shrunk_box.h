// A cheap test that rules out most pairs. Two boxes can overlap by more than a threshold only if
// their shrunk bounding boxes touch. Rounding is monotonic and touching edges count, so the test
// loses no pair. The bounding box of a rotated box is not shrunk.
#pragma once

#include "core/shapes.h"

namespace nmsfuse {

using ShrunkBox = Box;

NMSFUSE_INLINE bool touch(const ShrunkBox& a, const ShrunkBox& b) {
  return a.x1 <= b.x2 && b.x1 <= a.x2 && a.y1 <= b.y2 && b.y1 <= a.y2;
}

// Up to this overlap, two boxes have no effect on each other.
NMSFUSE_INLINE float no_effect_overlap(const Recipe& recipe, float iou) {
  const bool gaussian = recipe.decay == Decay::kGaussian && !recipe.adaptive;
  if (gaussian || recipe.penalty == Penalty::kMatrix) return 0;
  const float vote_iou = as<float>(recipe.vote_iou);
  return vote_iou < 0 ? iou : min(iou, vote_iou);
}

class BoxShrinker {
 public:
  NMSFUSE_INLINE BoxShrinker(const Recipe& recipe, float no_effect) : one_(recipe.plus_one) {
    const float least = clamped(no_effect, 0.0f, 1.0f) * kSlack;
    // IoU > t needs a shared width above t / (1 + t) of the sum of the widths. So do the heights.
    if (recipe.overlap != Overlap::kIos) inset_ = least / (1 + least);
    // ProbIoU > t bounds the Bhattacharyya distance, and so how many standard deviations apart the
    // centres can be.
    if (recipe.overlap == Overlap::kProbiou) {
      deviations_ = 2 * sqrtf(-logf(max(least * (2 - least), 1e-8f)) / 12) / kSlack;
    }
  }

  template <class Real>
  NMSFUSE_INLINE ShrunkBox operator()(const AxisAligned<Real>& box) const {
    // The corners are halved first, because the width of a finite box can overflow.
    const Real dx = (box.x2 / 2 - box.x1 / 2 + one_ / 2) * (2 * inset_);
    const Real dy = (box.y2 / 2 - box.y1 / 2 + one_ / 2) * (2 * inset_);
    return narrow<Real>(box.x1 + dx, box.y1 + dy, box.x2 + (one_ - dx), box.y2 + (one_ - dy));
  }

  template <class Real>
  NMSFUSE_INLINE ShrunkBox operator()(const Rotated<Real>& box) const {
    const Real dx = extent(box.width * box.cosine, box.height * box.sine);
    const Real dy = extent(box.width * box.sine, box.height * box.cosine);
    return narrow<Real>(box.x - dx, box.y - dy, box.x + dx, box.y + dy);
  }

  // Shrinking multiplies the width and height of an axis-aligned box by this.
  NMSFUSE_INLINE float side_scale() const { return 1 - 2 * inset_; }

 private:
  static constexpr float kSlack = 0.999f;

  template <class Real>
  NMSFUSE_INLINE Real extent(Real of_width, Real of_height) const {
    if (deviations_ > 0) return deviations_ * std::sqrt(square(of_width) + square(of_height));
    return (std::abs(of_width) + std::abs(of_height)) * (0.5f / kSlack);
  }

  template <class Real>
  static NMSFUSE_INLINE ShrunkBox narrow(Real x1, Real y1, Real x2, Real y2) {
    return {float(x1), float(y1), float(x2), float(y2)};
  }

  float one_;
  float inset_ = 0;
  float deviations_ = 0;
};

}  // namespace nmsfuse
