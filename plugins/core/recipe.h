// The parts of an NMS method. Names and defaults are those of nmsfuse.spec.Recipe.
#pragma once

#include "core/portable.h"

namespace nmsfuse {

enum class Geometry { kBox, kRotated, kBox3d };
enum class Overlap { kIou, kDiou, kIos, kProbiou, kBev, kVolume };
enum class Rank { kScore, kQuality };
enum class Suppressors { kKept, kBetter, kSelected };
enum class Decay { kNone, kGaussian, kLinear };
enum class Penalty { kProduct, kDistance, kMatrix };
enum class Vote { kNone, kWeighted, kWeightedFirst, kVariance, kRelocation };

// A number in both precisions, so that float32 kernels never touch a double, which is slow on GPUs.
struct Parameter {
  float float32;
  double float64;

  NMSFUSE_INLINE constexpr Parameter(double value)
      : float32(static_cast<float>(value)), float64(value) {}
};

template <class Real>
NMSFUSE_INLINE Real as(const Parameter& parameter) {
  if constexpr (std::is_same_v<Real, double>) {
    return parameter.float64;
  } else {
    return parameter.float32;
  }
}

struct Recipe {
  Geometry geometry = Geometry::kBox;
  Overlap overlap = Overlap::kIou;
  Rank rank = Rank::kScore;
  bool adaptive = false;
  Suppressors suppressors = Suppressors::kKept;
  Decay decay = Decay::kNone;
  Penalty penalty = Penalty::kProduct;
  Vote vote = Vote::kNone;

  Parameter score = 0.25;
  Parameter iou = 0.45;
  int max_det = 300;
  int top_k = 0;
  bool multi_label = false;
  bool agnostic = false;
  bool plus_one = false;
  Parameter beta = 0.6;
  Parameter sigma = 0.5;
  Parameter min_score = -1;  // negative: the candidate's own score threshold
  Parameter vote_iou = -1;   // negative: the suppressor's overlap threshold
  Parameter vote_sigma = 0.01;
  Parameter proximity = 0.5;
  bool include_top = false;

  // A compiler may drop the addition of -0, but not that of +0.
  NMSFUSE_INLINE float extra_pixel() const { return plus_one ? 1 : -0.0f; }

  NMSFUSE_INLINE bool decays() const { return decay != Decay::kNone; }

  // Detections come out in the order in which their candidates are visited.
  NMSFUSE_INLINE bool keeps_order() const { return !decays() && rank == Rank::kScore; }

  // The first overlap above the threshold decides a candidate, so its search can stop there.
  NMSFUSE_INLINE bool only_removes() const { return keeps_order() && vote == Vote::kNone; }

  NMSFUSE_INLINE int box_width() const {
    return geometry == Geometry::kBox ? 4 : geometry == Geometry::kRotated ? 5 : 7;
  }
};

}  // namespace nmsfuse
