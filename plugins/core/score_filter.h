// Decides which raw scores are candidates. A scan first compares raw values with a slightly low
// threshold, which is cheap and loses no candidate. `candidate_key` then makes the exact test.
#pragma once

#include "core/image.h"

namespace nmsfuse {

template <class Real>
class ScoreFilter {
 public:
  NMSFUSE_INLINE explicit ScoreFilter(const Image<Real>& image) : image_(image) {
    const Job& job = image.job;
    Real lowest = image.general_threshold();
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
  NMSFUSE_INLINE Real threshold() const { return threshold_; }

  // Returns the tighter threshold for the class scores of an anchor with this objectness.
  NMSFUSE_INLINE Real threshold_given(Real objectness) const {
    if (!image_.job.has_objectness || least_product_ <= 0) return threshold_;
    return raw_threshold(least_product_ / image_.probability(objectness));
  }

  // Returns the sort key, or kNoKey if this is no candidate.
  NMSFUSE_INLINE KeyFor<Real> candidate_key(int anchor, int channel, Real value,
                                            Real objectness) const {
    const Job& job = image_.job;
    int label = channel;
    if (job.labels) {
      const Real named = job.labels.at<Real>(image_.index, anchor);
      if (!(named >= 0 && named < static_cast<Real>(job.codec.classes))) return {};
      label = static_cast<int>(named);
    }
    Real rank = job.has_objectness ? image_.score_from(value, objectness) : value;
    const Real limit = job.class_scores ? in_rank_units(image_.score_threshold(label)) : general_;
    if (!(rank > limit && is_finite(value) && is_finite(objectness))) return {};
    if (job.recipe.rank == Rank::kQuality) {
      rank = job.quality.at<Real>(image_.index, anchor);
      if (!is_finite(rank)) return {};
    }
    return make_key(rank, anchor * job.codec.classes + label);
  }

 private:
  NMSFUSE_INLINE Real in_rank_units(Real limit) const {
    return image_.ranks_logits() ? logit(limit) : limit;
  }

  // Returns a raw value whose probability is below the given one by more than any rounding error.
  NMSFUSE_INLINE Real raw_threshold(Real probability) const {
    const Real safe = probability * 0.9999f;
    if (!image_.job.codec.logits) return safe;
    return safe < 1 ? std::log(safe / (1 - safe)) : INFINITY;
  }

  const Image<Real>& image_;
  Real general_, least_product_, threshold_;
};

}  // namespace nmsfuse
