// Runs a fused model in ONNX Runtime: run_onnxruntime MODEL PLUGIN_LIBRARY INPUT
// INPUT holds one preprocessed image as raw float32.
#include <onnxruntime_cxx_api.h>

#include <cstdio>
#include <fstream>
#include <vector>

int main(int count, char** arguments) {
  if (count != 4)
    return std::fputs("usage: run_onnxruntime MODEL PLUGIN_LIBRARY INPUT\n", stderr), 2;
  const Ort::Env environment;
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary(arguments[2]);  // a file for the onnx target needs none
  Ort::Session session(environment, arguments[1], options);

  auto shape = session.GetInputTypeInfo(0).GetTensorTypeAndShapeInfo().GetShape();
  shape[0] = 1;
  Ort::AllocatorWithDefaultOptions allocator;
  auto image = Ort::Value::CreateTensor<float>(allocator, shape.data(), shape.size());
  const size_t bytes = image.GetTensorTypeAndShapeInfo().GetElementCount() * sizeof(float);
  if (!std::ifstream(arguments[3], std::ios::binary)
           .read(image.GetTensorMutableData<char>(), bytes)) {
    return std::fprintf(stderr, "%s must hold %zu bytes\n", arguments[3], bytes), 2;
  }

  const auto name = session.GetInputNameAllocated(0, allocator);
  const char* inputs[] = {name.get()};
  const char* outputs[] = {"num_dets", "det_boxes", "det_scores", "det_classes"};
  const auto results = session.Run(Ort::RunOptions{}, inputs, &image, 1, outputs, 4);
  for (int i = 0; i < *results[0].GetTensorData<int32_t>(); ++i) {
    const float* box = results[1].GetTensorData<float>() + 4 * i;
    std::printf("%d %.3f %.1f %.1f %.1f %.1f\n", results[3].GetTensorData<int32_t>()[i],
                results[2].GetTensorData<float>()[i], box[0], box[1], box[2], box[3]);
  }
}
