// Soft-NMS on three boxes through the C library, with no inference engine.
#include <cuda_runtime_api.h>
#include <nmsfuse.h>

#include <cstdio>
#include <cstdlib>

namespace {

constexpr int kRows = 8;

struct Memory {
  float boxes[3][4] = {{0, 0, 10, 10}, {3, 0, 13, 10}, {6, 0, 16, 10}};
  float scores[3] = {0.9f, 0.8f, 0.7f};
  int32_t count, classes[kRows], indices[kRows];
  float kept_boxes[kRows][4], kept_scores[kRows];
};

void check(const char* error) {
  if (error) std::fprintf(stderr, "%s\n", error), std::exit(1);
}

void check(cudaError_t status) {
  check(status == cudaSuccess ? nullptr : cudaGetErrorString(status));
}

}  // namespace

int main() {
  const double rows = kRows;
  const nmsfuse_attribute attributes[] = {
      {"suppressors", "selected"}, {"decay", "gaussian"}, {"max_det", nullptr, &rows, 1}};
  nmsfuse_node* node;
  check(nmsfuse_create(attributes, 3, &node));

  const int64_t box_shape[] = {1, 3, 4}, score_shape[] = {1, 3, 1};
  nmsfuse_tensor inputs[] = {{nullptr, NMSFUSE_FLOAT32, 3, box_shape},
                             {nullptr, NMSFUSE_FLOAT32, 3, score_shape}};
  size_t bytes;
  check(nmsfuse_workspace_size(node, inputs, 2, &bytes));
  std::printf("workspace: %zu bytes\n", bytes);

  void *workspace, *shared;
  check(cudaMalloc(&workspace, bytes));
  check(cudaMallocManaged(&shared, sizeof(Memory)));
  Memory& m = *static_cast<Memory*>(shared) = Memory{};
  inputs[0].data = m.boxes, inputs[1].data = m.scores;
  const nmsfuse_outputs outputs{&m.count, m.kept_boxes[0], m.kept_scores, m.classes, m.indices};
  check(nmsfuse_enqueue(node, inputs, 2, &outputs, workspace, bytes, nullptr));
  check(cudaDeviceSynchronize());
  for (int i = 0; i < m.count; ++i) std::printf("box %d: %.3f\n", m.indices[i], m.kept_scores[i]);
  nmsfuse_destroy(node);
}
