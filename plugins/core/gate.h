// Which of a head's values are candidates. A scan compares raw values with the floors, which
// never lose one, and leaves the exact decision to `admit`.
#pragma once

#include "core/image.h"

namespace nmsfuse {

class Gate {
 public:
  NMSFUSE_INLINE explicit Gate(const Image& image) : image_(image) {
    const Job& job = image.job;
    float lowest = image.general_limit();
    general_ = in_rank_units(lowest);
    if (job.class_scores) {
      lowest = INFINITY;
      for (int c = 0; c < job.codec.classes; ++c) lowest = lesser(image.score_limit(c), lowest);
    }
    least_product_ = job.codec.root_score ? square(lowest) : lowest;
    if (job.has_objectness) {
      floor_ = raw_floor(least_product_);
    } else {
      floor_ = job.class_scores ? in_rank_units(lowest) : general_;
    }
  }

  // Neither a class value nor an objectness at or below this makes a candidate.
  NMSFUSE_INLINE float floor() const { return floor_; }

  // The same for the class values of one anchor.
  NMSFUSE_INLINE float floor_given(float objectness) const {
    if (!image_.job.has_objectness || least_product_ <= 0) return floor_;
    return raw_floor(least_product_ / image_.probability(objectness));
  }

  // The candidate's key, or kNoKey.
  NMSFUSE_INLINE Key admit(int anchor, int channel, float value, float objectness) const {
    const Job& job = image_.job;
    int label = channel;
    if (job.labels) {
      const float named = job.labels.at(image_.index, anchor);
      if (!(named >= 0 && named < static_cast<float>(job.codec.classes))) return kNoKey;
      label = static_cast<int>(named);
    }
    float rank = job.has_objectness ? image_.score_from(value, objectness) : value;
    const float limit = job.class_scores ? in_rank_units(image_.score_limit(label)) : general_;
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

  // A raw value whose probability lies safely below the given one.
  NMSFUSE_INLINE float raw_floor(float probability) const {
    const float safe = probability * 0.9999f;
    if (!image_.job.codec.logits) return safe;
    return safe < 1 ? logf(safe / (1 - safe)) : INFINITY;
  }

  const Image& image_;
  float general_, least_product_, floor_;
};

}  // namespace nmsfuse
