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

struct Recipe {
  Geometry geometry = Geometry::kBox;
  Overlap overlap = Overlap::kIou;
  Rank rank = Rank::kScore;
  bool adaptive = false;
  Suppressors suppressors = Suppressors::kKept;
  Decay decay = Decay::kNone;
  Penalty penalty = Penalty::kProduct;
  Vote vote = Vote::kNone;

  float score = 0.25f;
  float iou = 0.45f;
  int max_det = 300;
  int top_k = 0;
  bool multi_label = false;
  bool agnostic = false;
  bool plus_one = false;
  float beta = 0.6f;
  float sigma = 0.5f;
  float min_score = -1;  // negative: the candidate's own score threshold
  float vote_iou = -1;   // negative: the suppressor's overlap threshold
  float vote_sigma = 0.01f;
  float proximity = 0.5f;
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
