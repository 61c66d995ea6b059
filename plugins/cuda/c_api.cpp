#include "core/export.h"
#include "core/node.h"
#include "cuda/nms.h"
#include "include/nmsfuse.h"

using namespace nmsfuse;

struct nmsfuse_node {
  Node node;
};

namespace {

template <class Work>
const char* message_of(Work work) noexcept {
  thread_local std::string message;
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

Job job_of(const nmsfuse_node* node, const nmsfuse_tensor* inputs, int32_t count) {
  std::vector<Tensor> tensors;
  for (const nmsfuse_tensor* in = inputs; in < inputs + count; ++in) {
    const ElementType type = in->type == NMSFUSE_FLOAT32   ? ElementType::kFloat32
                             : in->type == NMSFUSE_FLOAT16 ? ElementType::kFloat16
                             : in->type == NMSFUSE_INT32   ? ElementType::kInt32
                                                           : ElementType::kOther;
    tensors.emplace_back(in->data, type, in->rank, in->shape, in->strides);
  }
  return node->node.bind(tensors);
}

}  // namespace

const char* nmsfuse_create(const nmsfuse_attribute* attributes, int32_t count,
                           nmsfuse_node** node) {
  return message_of([&] {
    Attributes given;
    for (const nmsfuse_attribute* next = attributes; next < attributes + count; ++next) {
      if (next->text) {
        given[next->name] = next->text;
      } else {
        given[next->name] = std::vector<double>(next->numbers, next->numbers + next->count);
      }
    }
    *node = new nmsfuse_node{Node(given)};
  });
}

void nmsfuse_destroy(nmsfuse_node* node) { delete node; }

const char* nmsfuse_workspace_size(const nmsfuse_node* node, const nmsfuse_tensor* inputs,
                                   int32_t count, size_t* bytes) {
  return message_of([&] { *bytes = cuda::workspace_size(job_of(node, inputs, count)); });
}

const char* nmsfuse_enqueue(const nmsfuse_node* node, const nmsfuse_tensor* inputs, int32_t count,
                            const nmsfuse_outputs* outputs, void* workspace, size_t workspace_bytes,
                            void* stream) {
  return message_of([&] {
    Job job = job_of(node, inputs, count);
    const size_t needed = cuda::workspace_size(job);
    if (workspace_bytes < needed) {
      refuse("the workspace has ", workspace_bytes, " bytes, and these inputs need ", needed);
    }
    job.outputs = {outputs->count, outputs->boxes, outputs->scores, outputs->classes,
                   outputs->indices};
    cuda::enqueue(job, workspace, stream);
  });
}

// The rest serves nmsfuse.nms on CUDA tensors, and is not part of the installed header.
extern "C" {

// Contiguous boxes in rank order, with 4 or 5 values each.
struct nmsfuse_list {
  const void* boxes;
  const int64_t* groups;
  double iou;
  int32_t size, width, is_double;

  BoxList list() const {
    BoxList list;
    list.geometry = width == 4 ? Geometry::kBox : Geometry::kRotated;
    list.iou = iou;
    list.size = size;
    list.boxes = {boxes, width, 1, is_double != 0};
    list.groups = groups;
    return list;
  }
};

NMSFUSE_API const char* nmsfuse_list_place_keys(const nmsfuse_list* boxes, int64_t* keys,
                                                size_t* workspace_bytes, void* stream) {
  *workspace_bytes = cuda::list_workspace_size(boxes->size);
  return message_of([&] { cuda::enqueue_spatial_keys(boxes->list(), keys, stream); });
}

NMSFUSE_API const char* nmsfuse_list_keep(const nmsfuse_list* boxes, const int64_t* spatial_order,
                                          bool* kept, void* workspace, void* stream) {
  return message_of(
      [&] { cuda::enqueue_keep(boxes->list(), spatial_order, kept, workspace, stream); });
}
}
