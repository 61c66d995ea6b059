// Runs an engine that `nmsfuse build` wrote for a batch of 1: run_tensorrt ENGINE INPUT
// INPUT holds one preprocessed image, raw, in the engine's input type.
#include <NvInferRuntime.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <iterator>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace {

struct Logger : nvinfer1::ILogger {
  void log(Severity severity, const char* message) noexcept override {
    if (severity <= Severity::kWARNING) std::fprintf(stderr, "%s\n", message);
  }
};

std::vector<char> read(const char* path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 3) return std::fputs("usage: run_tensorrt ENGINE INPUT\n", stderr), 2;
  Logger logger;
  const std::unique_ptr<nvinfer1::IRuntime> runtime(nvinfer1::createInferRuntime(logger));
  if (!runtime) return 1;
  runtime->setEngineHostCodeAllowed(true);  // the plugin library is inside the engine
  const auto plan = read(arguments[1]), image = read(arguments[2]);
  const std::unique_ptr<nvinfer1::ICudaEngine> engine(
      runtime->deserializeCudaEngine(plan.data(), plan.size()));
  if (!engine) return 1;
  const std::unique_ptr<nvinfer1::IExecutionContext> context(engine->createExecutionContext());
  const char* input = engine->getIOTensorName(0);
  context->setInputShape(input,
                         engine->getProfileShape(input, 0, nvinfer1::OptProfileSelector::kMIN));

  // Every output has a fixed shape, so buffers are set up once.
  std::map<std::string, void*> buffers;
  for (int i = 0; i < engine->getNbIOTensors(); ++i) {
    const char* name = engine->getIOTensorName(i);
    const nvinfer1::Dims shape = context->getTensorShape(name);
    size_t bytes = 4;
    for (int axis = 0; axis < shape.nbDims; ++axis) bytes *= shape.d[axis];
    if (cudaMallocManaged(&buffers[name], bytes) != cudaSuccess) return 1;
    context->setTensorAddress(name, buffers[name]);
    if (i == 0) std::memcpy(buffers[name], image.data(), std::min(bytes, image.size()));
  }
  if (!context->enqueueV3(cudaStreamPerThread) || cudaDeviceSynchronize() != cudaSuccess) return 1;

  for (int i = 0; i < *static_cast<int32_t*>(buffers["num_dets"]); ++i) {
    const float* box = static_cast<float*>(buffers["det_boxes"]) + 4 * i;
    std::printf("%d %.3f %.1f %.1f %.1f %.1f\n", static_cast<int32_t*>(buffers["det_classes"])[i],
                static_cast<float*>(buffers["det_scores"])[i], box[0], box[1], box[2], box[3]);
  }
}
