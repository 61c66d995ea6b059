// One call's work as plain data, so that it can be a CUDA kernel's argument.
#pragma once

#include "core/limits.h"
#include "core/recipe.h"

namespace nmsfuse {

// Channels of a tensor, read in place. Strides count elements. In a float64 job every view is
// float64, and in other jobs each is float32 or float16.
struct View {
  const void* data = nullptr;
  int64_t image_stride = 0;
  int64_t anchor_stride = 0;
  int64_t channel_stride = 0;
  bool is_half = false;

  NMSFUSE_INLINE explicit operator bool() const { return data != nullptr; }

  template <class T>
  NMSFUSE_INLINE const T* address(int image, int anchor, int channel = 0) const {
    return static_cast<const T*>(data) +
           (image * image_stride + anchor * anchor_stride + channel * channel_stride);
  }

  template <class Real = float>
  NMSFUSE_INLINE Real at(int image, int anchor, int channel = 0) const {
    if constexpr (std::is_same_v<Real, float>) {
      if (is_half) return half_to_float(*address<Half>(image, anchor, channel));
    }
    return *address<Real>(image, anchor, channel);
  }
};

struct Level {
  View scores, boxes, objectness;
  int first_anchor = 0;
  int anchors = 0;
};

enum class Coding { kCorners, kCenter, kExponent, kSigmoid, kDistance };

// How to read the head's values. Names and formulas are those of nmsfuse.spec.Layout.
struct Codec {
  int classes = 0;
  Coding coding = Coding::kCorners;
  int bins = 1;
  bool y_first = false;
  float size_scale = 1;
  bool per_class_boxes = false;
  bool logits = false;
  bool root_score = false;
};

struct Outputs {
  int32_t* count = nullptr;
  void* boxes = nullptr;  // float64 in a float64 job, and otherwise float32; so are the scores
  void* scores = nullptr;
  int32_t* classes = nullptr;
  int32_t* indices = nullptr;

  // From an engine's five buffers, in this order.
  static Outputs at(void* const* buffers) {
    return {static_cast<int32_t*>(buffers[0]), buffers[1], buffers[2],
            static_cast<int32_t*>(buffers[3]), static_cast<int32_t*>(buffers[4])};
  }
};

struct Job {
  Recipe recipe;
  Codec codec;
  int batch = 0;
  int anchors = 0;
  int score_channels = 0;
  int box_channels = 0;  // of one box
  int level_count = 0;
  bool has_objectness = false;
  bool is_double = false;  // only the CPU kernel runs such a job
  Level levels[kMaxLevels];
  View angles, labels, quality, density, variances;
  View priors, score_threshold, iou_threshold;
  const void* class_scores = nullptr;  // of the same type as the output scores
  const int32_t* class_groups = nullptr;
  Outputs outputs;

  NMSFUSE_INLINE const Level& level_of(int anchor) const {
    int level = level_count - 1;
    while (anchor < levels[level].first_anchor) --level;
    return levels[level];
  }

  NMSFUSE_INLINE int candidates_per_anchor() const {
    return recipe.multi_label ? score_channels : 1;
  }
};

}  // namespace nmsfuse
