// Decides which raw scores are candidates. A scan first compares raw values with a slightly low
// threshold, which is cheap and loses no candidate. `candidate_key` then makes the exact test.
#pragma once

#include "core/image.h"

namespace nmsfuse {

class ScoreFilter {
 public:
  NMSFUSE_INLINE explicit ScoreFilter(const Image& image) : image_(image) {
    const Job& job = image.job;
    float lowest = image.general_threshold();
    general_ = in_rank_units(lowest);
    if (job.class_scores) {
      lowest = INFINITY;
      for (int c = 0; c < job.codec.classes; ++c) lowest = min(image.score_threshold(c), lowest);
    }
    least_product_ = job.codec.root_score ? square(lowest) : lowest;
    if (job.has_objectness) {
      threshold_ = raw_threshold(least_product_);
    } else {
      threshold_ = job.class_scores ? in_rank_units(lowest) : general_;
    }
  }

  // A raw class score or objectness at or below this cannot make a candidate.
  NMSFUSE_INLINE float threshold() const { return threshold_; }

  // Returns the tighter threshold for the class scores of an anchor with this objectness.
  NMSFUSE_INLINE float threshold_given(float objectness) const {
    if (!image_.job.has_objectness || least_product_ <= 0) return threshold_;
    return raw_threshold(least_product_ / image_.probability(objectness));
  }

  // Returns the sort key, or kNoKey if this is no candidate.
  NMSFUSE_INLINE Key candidate_key(int anchor, int channel, float value, float objectness) const {
    const Job& job = image_.job;
    int label = channel;
    if (job.labels) {
      const float named = job.labels.at(image_.index, anchor);
      if (!(named >= 0 && named < static_cast<float>(job.codec.classes))) return kNoKey;
      label = static_cast<int>(named);
    }
    float rank = job.has_objectness ? image_.score_from(value, objectness) : value;
    const float limit = job.class_scores ? in_rank_units(image_.score_threshold(label)) : general_;
    if (!(rank > limit && is_finite(value) && is_finite(objectness))) return kNoKey;
    if (job.recipe.rank == Rank::kQuality) {
      rank = job.quality.at(image_.index, anchor);
      if (!is_finite(rank)) return kNoKey;
    }
    return make_key(rank, anchor * job.codec.classes + label);
  }

 private:
  NMSFUSE_INLINE float in_rank_units(float limit) const {
    return image_.ranks_logits() ? logit(limit) : limit;
  }

  // Returns a raw value whose probability is below the given one by more than any rounding error.
  NMSFUSE_INLINE float raw_threshold(float probability) const {
    const float safe = probability * 0.9999f;
    if (!image_.job.codec.logits) return safe;
    return safe < 1 ? logf(safe / (1 - safe)) : INFINITY;
  }

  const Image& image_;
  float general_, least_product_, threshold_;
};

}  // namespace nmsfuse
