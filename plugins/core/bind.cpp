#include <algorithm>

#include "core/node.h"

namespace nmsfuse {

static std::ostream& operator<<(std::ostream& out, const Tensor& tensor) {
  out << '[';
  for (int axis = 0; axis < tensor.rank; ++axis) out << (axis ? "," : "") << tensor.shape[axis];
  return out << ']';
}

namespace {

// This is far above the size of any real tensor, and low enough that no offset overflows.
constexpr int64_t kMaxElements = int64_t{1} << 48;

int64_t elements(const Tensor& tensor, int first_axis, int end_axis) {
  int64_t product = 1;
  for (int axis = first_axis; axis < end_axis; ++axis) product *= tensor.shape[axis];
  return product;
}

// Returns the stride of several axes when they are flattened into one.
int64_t joint_stride(const Tensor& tensor, int first_axis, int end_axis) {
  int64_t stride = 1, size = 1;
  for (int axis = end_axis - 1; axis >= first_axis; --axis) {
    if (tensor.shape[axis] <= 1) continue;
    if (size == 1) stride = tensor.strides[axis];
    if (tensor.strides[axis] != stride * size) refuse("tensor ", tensor, " must be contiguous");
    size *= tensor.shape[axis];
  }
  return stride;
}

class Binder {
 public:
  Binder(const std::vector<Tensor>& inputs, bool is_double)
      : inputs_(inputs), is_double_(is_double) {}

  const Tensor& input(const char* role, int index) const {
    if (size_t(index) >= inputs_.size()) {
      refuse(role, " are input ", index, ", but the node has ", inputs_.size(), " inputs");
    }
    return inputs_[index];
  }

  const Tensor& floats(const char* role, int index, int least_rank) const {
    const Tensor& tensor = input(role, index);
    if (is_double_) {
      if (tensor.type != ElementType::kFloat64) refuse(role, " must be float64, like input 0");
    } else if (tensor.type != ElementType::kFloat32 && tensor.type != ElementType::kFloat16) {
      refuse(role, " must be float32 or float16");
    }
    if (tensor.rank < least_rank) refuse(role, " need at least ", least_rank, " axes: ", tensor);
    return tensor;
  }

  // With `exact`, the tensor may hold no other channels.
  View view(const char* role, const Field& field, int64_t batch, int64_t anchors, int64_t channels,
            bool exact = false) const {
    const Tensor& tensor = floats(role, field.input, 2);
    if (tensor.shape[0] != batch) refuse(role, " ", tensor, " must have a batch of ", batch);
    if (batch == 0 || anchors == 0) return {};
    // The axes on one side of `split` count the anchors, those on the other the channels.
    const bool first = field.channels_first;
    int split = first ? tensor.rank : 1;
    const auto anchors_at = [&](int at) {
      return first ? elements(tensor, at, tensor.rank) : elements(tensor, 1, at);
    };
    while (anchors_at(split) != anchors && split != (first ? 1 : tensor.rank)) {
      split += first ? -1 : 1;
    }
    const int64_t held = elements(tensor, 1, tensor.rank) / anchors;
    if (anchors_at(split) != anchors || held < field.start + channels ||
        (exact && held != channels)) {
      refuse(role, " ", tensor, " must hold ", field.start + channels, " channels for each of ",
             anchors, " anchors");
    }
    const int64_t outer = joint_stride(tensor, 1, split);
    const int64_t inner = joint_stride(tensor, split, tensor.rank);
    View view{nullptr, tensor.strides[0], first ? inner : outer, first ? outer : inner,
              tensor.type == ElementType::kFloat16};
    // An engine builder asks for the workspace size before there is any data.
    if (tensor.data) {
      const int64_t offset = field.start * view.channel_stride *
                             (is_double_     ? 8
                              : view.is_half ? 2
                                             : 4);
      view.data = static_cast<const char*>(tensor.data) + offset;
    }
    return view;
  }

  template <class T>
  const T* class_table(const char* role, int index, ElementType type, int classes) const {
    if (index < 0) return nullptr;
    const Tensor& tensor = input(role, index);
    if (tensor.type != type || tensor.rank != 1 || tensor.shape[0] != classes ||
        joint_stride(tensor, 0, 1) != 1) {
      refuse(role, " must be ",
             type == ElementType::kInt32 ? "int32 ["
             : is_double_                ? "float64 ["
                                         : "float32 [",
             classes, "], not ", tensor);
    }
    return static_cast<const T*>(tensor.data);
  }

  View priors(int index, int anchors) const {
    if (index < 0) return {};
    const Tensor& tensor = floats("priors", index, 2);
    const bool shared = tensor.shape[0] == 1;
    if (tensor.rank != 2 || tensor.shape[1] != 6 || (!shared && tensor.shape[0] != anchors)) {
      refuse("priors must be [", anchors, ",6] or [1,6], not ", tensor);
    }
    return {tensor.data, 0, shared ? 0 : tensor.strides[0], tensor.strides[1],
            tensor.type == ElementType::kFloat16};
  }

 private:
  const std::vector<Tensor>& inputs_;
  const bool is_double_;
};

// The float64 kernel serves calls from Python, whose boxes and scores are already decoded.
void check_decoded(const Node& node) {
  const Codec& codec = node.codec;
  if (codec.coding != Coding::kCorners || codec.bins != 1 || codec.y_first || codec.logits ||
      node.scores.size() != 1 || !node.objectness.empty() || !node.angles.empty() ||
      node.priors_input >= 0) {
    refuse("raw head outputs must be float32 or float16");
  }
}

void bind_levels(const Node& node, const Binder& binder, Job& job) {
  const int64_t box_sets = job.codec.per_class_boxes ? job.codec.classes : 1;
  int64_t total = 0;
  for (size_t i = 0; i < node.scores.size(); ++i) {
    const Field& field = node.scores[i];
    const Tensor& scores = binder.floats("scores", field.input, 3);
    const int64_t anchors = field.channels_first ? elements(scores, 2, scores.rank)
                                                 : elements(scores, 1, scores.rank - 1);
    if (total + anchors > kMaxScores / job.codec.classes) {
      refuse("anchors x classes must be at most ", kMaxScores);
    }
    Level& level = job.levels[job.level_count++];
    level.first_anchor = static_cast<int>(total);
    level.anchors = static_cast<int>(anchors);
    level.scores = binder.view("scores", field, job.batch, anchors, job.score_channels);
    level.boxes = binder.view("boxes", node.boxes[i], job.batch, anchors,
                              box_sets * job.box_channels, node.codec.classes == 0);
    if (job.has_objectness) {
      level.objectness = binder.view("objectness", node.objectness[i], job.batch, anchors, 1);
    }
    total += anchors;
  }
  job.anchors = static_cast<int>(total);
}

}  // namespace

Tensor::Tensor(const void* values, ElementType element, int64_t axes, const int64_t* sizes,
               const int64_t* steps)
    : data(values), type(element), rank(static_cast<int>(axes)) {
  if (axes < 0 || axes > kMaxRank) refuse("a tensor may have up to ", kMaxRank, " axes");
  int64_t size = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    if (sizes[axis] < 0 || sizes[axis] > kMaxElements / size) {
      refuse("a tensor's size is negative or too large: ", sizes[axis]);
    }
    shape[axis] = sizes[axis];
    strides[axis] = steps ? steps[axis] : size;
    size *= max<int64_t>(sizes[axis], 1);
  }
}

int Node::input_count() const {
  int highest = std::max({priors_input, score_threshold_input, iou_threshold_input,
                          class_scores_input, class_groups_input});
  for (const auto* role :
       {&boxes, &scores, &objectness, &angles, &labels, &quality, &density, &variances}) {
    for (const Field& field : *role) highest = std::max(highest, field.input);
  }
  return highest + 1;
}

bool Node::needs_float32(int input) const {
  return input == priors_input || input == score_threshold_input || input == iou_threshold_input ||
         input == class_scores_input;
}

Job Node::bind(const std::vector<Tensor>& inputs) const {
  Job job;
  job.is_double = !inputs.empty() && inputs[0].type == ElementType::kFloat64;
  if (job.is_double) check_decoded(*this);
  const Binder binder(inputs, job.is_double);
  job.recipe = recipe;
  job.codec = codec;
  const Tensor& lead = binder.floats("scores", scores[0].input, 3);
  if (lead.shape[0] > kMaxBatch) refuse("the batch must be at most ", kMaxBatch, ": ", lead);
  job.batch = static_cast<int>(lead.shape[0]);
  if (codec.classes == 0) {
    const int64_t held = lead.shape[scores[0].channels_first ? 1 : lead.rank - 1] - scores[0].start;
    if (held < 1 || held > kMaxClasses) refuse("scores ", lead, " need 1 to 2^20 classes");
    job.codec.classes = static_cast<int>(held);
  }
  job.score_channels = labels.empty() ? job.codec.classes : 1;
  job.box_channels = recipe.box_width();
  if (recipe.geometry != Geometry::kBox3d) {
    job.box_channels += 4 * (codec.bins - 1) - !angles.empty();
  }
  job.has_objectness = !objectness.empty();
  bind_levels(*this, binder, job);

  const auto of_head = [&](const char* role, const std::vector<Field>& field, int channels) {
    return field.empty() ? View{} : binder.view(role, field[0], job.batch, job.anchors, channels);
  };
  job.angles = of_head("angles", angles, 1);
  job.labels = of_head("labels", labels, 1);
  job.quality = of_head("qualities", quality, 1);
  job.density = of_head("densities", density, 1);
  job.variances = of_head("variances", variances, 4);
  const auto per_image = [&](const char* role, int input) {
    return input < 0 ? View{} : binder.view(role, {input}, job.batch, 1, 1, true);
  };
  job.score_threshold = per_image("score thresholds", score_threshold_input);
  job.iou_threshold = per_image("IoU thresholds", iou_threshold_input);
  job.priors = binder.priors(priors_input, job.anchors);
  const ElementType real = job.is_double ? ElementType::kFloat64 : ElementType::kFloat32;
  job.class_scores =
      binder.class_table<void>("class scores", class_scores_input, real, job.codec.classes);
  job.class_groups = binder.class_table<int32_t>("class groups", class_groups_input,
                                                 ElementType::kInt32, job.codec.classes);
  return job;
}

}  // namespace nmsfuse
