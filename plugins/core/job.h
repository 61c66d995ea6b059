// One call's work as plain data, so that it can be a CUDA kernel's argument.
#pragma once

#include "core/limits.h"
#include "core/recipe.h"

namespace nmsfuse {

// Channels of a float32 or float16 tensor, read in place. Strides count elements.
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

  NMSFUSE_INLINE float at(int image, int anchor, int channel = 0) const {
    return is_half ? to_real(*address<Half>(image, anchor, channel))
                   : *address<float>(image, anchor, channel);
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
  float* boxes = nullptr;
  float* scores = nullptr;
  int32_t* classes = nullptr;
  int32_t* indices = nullptr;

  // From an engine's five buffers, in this order.
  static Outputs at(void* const* buffers) {
    return {static_cast<int32_t*>(buffers[0]), static_cast<float*>(buffers[1]),
            static_cast<float*>(buffers[2]), static_cast<int32_t*>(buffers[3]),
            static_cast<int32_t*>(buffers[4])};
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
  Level levels[kMaxLevels];
  View angles, labels, quality, density, variances;
  View priors, score_threshold, iou_threshold;
  const float* class_scores = nullptr;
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
