// A node is a validated set of attributes. It turns the tensors of one call into a job.
#pragma once

#include "core/attributes.h"
#include "core/job.h"

namespace nmsfuse {

constexpr int kMaxRank = 8;
constexpr int kOutputCount = 5;

enum class ElementType { kFloat32, kFloat16, kFloat64, kInt32, kOther };

struct Tensor {
  const void* data = nullptr;
  ElementType type = ElementType::kOther;
  int rank = 0;
  int64_t shape[kMaxRank] = {};
  int64_t strides[kMaxRank] = {};

  // Row-major, unless `steps` gives the strides in elements.
  Tensor(const void* values, ElementType element, int64_t axes, const int64_t* sizes,
         const int64_t* steps = nullptr);
};

// Channels of one input, from channel `start` on.
struct Field {
  int input = 0;
  bool channels_first = false;
  int start = 0;
};

struct Node {
  // Both throw std::invalid_argument, with the attribute or input that is at fault.
  explicit Node(const Attributes& attributes);
  Job bind(const std::vector<Tensor>& inputs) const;

  // One more than the highest input that an attribute names.
  int input_count() const;

  // Engines may lower other inputs to float16, but not these.
  bool needs_float32(int input) const;

  Recipe recipe;
  Codec codec;
  // By default input 0 is boxes [B,N,4] and input 1 is scores [B,N,C].
  std::vector<Field> boxes{{0}}, scores{{1}}, objectness;
  std::vector<Field> angles, labels, quality, density, variances;
  int priors_input = -1;
  int score_threshold_input = -1;
  int iou_threshold_input = -1;
  int class_scores_input = -1;
  int class_groups_input = -1;

 private:
  Node() = default;
  friend const std::vector<AttributeInfo>& known_attributes();
};

}  // namespace nmsfuse
