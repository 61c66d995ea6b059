// One image of a job. It reads the image's candidates and writes its detections.
#pragma once

#include "core/decode.h"
#include "core/key.h"

namespace nmsfuse {

template <class Shape>
struct Candidate {
  Key key;  // holds its rank and its id, which is anchor * classes + class
  Shape shape;
  int group;
  float score;
  float threshold;    // the overlap above which it suppresses
  float max_overlap;  // its largest overlap with a suppressor, for Matrix NMS
};

class Image {
 public:
  NMSFUSE_INLINE Image(const Job& whole, int position)
      : job(whole),
        recipe(whole.recipe),
        index(position),
        iou(threshold(job.iou_threshold, recipe.iou)),
        score_(threshold(job.score_threshold, recipe.score)),
        ranks_logits_(job.codec.logits && !job.has_objectness) {}

  NMSFUSE_INLINE int anchor_of(int id) const { return id / job.codec.classes; }
  NMSFUSE_INLINE int class_of(int id) const { return id % job.codec.classes; }

  NMSFUSE_INLINE int groups() const { return recipe.agnostic ? 1 : job.codec.classes; }

  NMSFUSE_INLINE int group_of(int label) const {
    return recipe.agnostic ? 0 : job.class_groups ? job.class_groups[label] : label;
  }

  NMSFUSE_INLINE float score_threshold(int label) const {
    return job.class_scores && job.class_scores[label] >= 0 ? job.class_scores[label] : score_;
  }

  // A decayed score has to stay above this.
  NMSFUSE_INLINE float min_score_of(int id) const {
    if (recipe.min_score >= 0) return recipe.min_score;
    return job.class_scores ? score_threshold(class_of(id)) : score_;
  }

  NMSFUSE_INLINE float objectness(const Level& level, int anchor_in_level) const {
    return job.has_objectness ? level.objectness.at(index, anchor_in_level) : 1;
  }

  NMSFUSE_INLINE float score_from(float value, float objectness) const {
    if (!job.has_objectness) return job.codec.logits ? sigmoid(value) : value;
    const float product = probability(objectness) * probability(value);
    return job.codec.root_score ? sqrtf(product) : product;
  }

  NMSFUSE_INLINE float probability(float value) const {
    return job.codec.logits ? sigmoid(value) : clamped(value, 0.0f, 1.0f);
  }

  NMSFUSE_INLINE bool ranks_logits() const { return ranks_logits_; }
  NMSFUSE_INLINE float general_threshold() const { return score_; }

  template <class Shape>
  NMSFUSE_INLINE bool decode(int id, Shape& shape) const {
    return BoxDecoder(job, index, anchor_of(id), class_of(id)).decode(shape);
  }

  // Returns false if something about the candidate is not finite.
  template <class Shape>
  NMSFUSE_INLINE bool load(Key key, Candidate<Shape>& candidate) const {
    const int id = id_of(key), anchor = anchor_of(id), label = class_of(id);
    candidate.key = key;
    candidate.group = group_of(label);
    candidate.score = recipe.rank == Rank::kQuality ? score_at(id)
                      : ranks_logits_               ? sigmoid(value_of(key))
                                                    : value_of(key);
    candidate.threshold = iou;
    candidate.max_overlap = 0;
    bool finite = BoxDecoder(job, index, anchor, label).decode(candidate.shape);
    if (recipe.adaptive) {
      const float density = job.density.at(index, anchor);
      candidate.threshold = max(density, iou);
      finite = finite && is_finite(density);
    }
    if (recipe.vote == Vote::kVariance) {
      for (int side = 0; side < 4; ++side) {
        finite = finite && is_finite(job.variances.at(index, anchor, side));
      }
    }
    return finite;
  }

  NMSFUSE_INLINE float variance(int id, int side) const {
    return max(job.variances.at(index, anchor_of(id), side), 1e-10f);
  }

  NMSFUSE_INLINE int64_t output_row(int row) const { return int64_t{index} * recipe.max_det + row; }

  template <class Shape>
  NMSFUSE_INLINE void write_box(int row, const Shape& shape) const {
    shape.write(recipe.geometry, job.outputs.boxes + output_row(row) * recipe.box_width());
  }

  template <class Shape>
  NMSFUSE_INLINE void write(int row, int id, float score, const Shape& shape) const {
    write_box(row, shape);
    job.outputs.scores[output_row(row)] = score;
    job.outputs.classes[output_row(row)] = class_of(id);
    job.outputs.indices[output_row(row)] = anchor_of(id);
  }

  // Writes the count and the padding rows. The rows are divided among `workers` threads.
  NMSFUSE_INLINE void finish(int count, int worker = 0, int workers = 1) const {
    const Outputs out = job.outputs;
    if (worker == 0) out.count[index] = count;
    const int64_t first = output_row(count), end = output_row(recipe.max_det);
    const int width = recipe.box_width();
    for (int64_t i = first * width + worker; i < end * width; i += workers) out.boxes[i] = 0;
    for (int64_t i = first + worker; i < end; i += workers) out.scores[i] = 0;
    for (int64_t i = first + worker; i < end; i += workers) out.classes[i] = 0;
    for (int64_t i = first + worker; i < end; i += workers) out.indices[i] = -1;
  }

  const Job& job;
  const Recipe& recipe;
  const int index;
  const float iou;

 private:
  NMSFUSE_INLINE float threshold(const View& at_run_time, float fixed) const {
    return at_run_time ? max(0.0f, at_run_time.at(index, 0)) : fixed;
  }

  NMSFUSE_INLINE float value_at(int id) const {
    const int anchor = anchor_of(id);
    const Level& level = job.level_of(anchor);
    return level.scores.at(index, anchor - level.first_anchor, job.labels ? 0 : class_of(id));
  }

  NMSFUSE_INLINE float score_at(int id) const {
    const int anchor = anchor_of(id);
    const Level& level = job.level_of(anchor);
    return score_from(value_at(id), objectness(level, anchor - level.first_anchor));
  }

  const float score_;
  const bool ranks_logits_;
};

}  // namespace nmsfuse
