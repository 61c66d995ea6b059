// The node as an ONNX Runtime custom operator, on the CPU and, where built, on CUDA.
#define ORT_API_MANUAL_INIT
#include <onnxruntime_cxx_api.h>

#include <atomic>
#include <memory>

#include "core/export.h"
#include "core/node.h"
#include "cpu/nms.h"
#include "cuda/nms.h"

namespace nmsfuse::onnxruntime {
namespace {

// No exception may cross into ONNX Runtime.
template <class Work>
OrtStatus* guarded(Work work) noexcept {
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    const std::string message = std::string(kOpType) + ": " + error.what();
    return Ort::GetApi().CreateStatus(ORT_INVALID_ARGUMENT, message.c_str());
  }
}

// The API cannot tell a missing attribute from one of another type, so each type is tried, and
// the core validates what was found.
Attributes attributes_of(const OrtKernelInfo* info) {
  const OrtApi& api = Ort::GetApi();
  const Ort::ConstKernelInfo reader(info);
  const auto found = [](OrtStatus* status) { return Ort::Status(status).IsOK(); };
  Attributes attributes;
  for (const AttributeInfo& known : known_attributes()) {
    const char* name = known.name;
    float real;
    int64_t whole;
    size_t size = 0;
    if (found(api.KernelInfoGetAttribute_float(info, name, &real))) {
      attributes[name] = std::vector<double>{real};
    } else if (found(api.KernelInfoGetAttribute_int64(info, name, &whole))) {
      attributes[name] = std::vector<double>{static_cast<double>(whole)};
    } else if (found(api.KernelInfoGetAttribute_string(info, name, nullptr, &size))) {
      attributes[name] = reader.GetAttribute<std::string>(name);
    } else if (found(api.KernelInfoGetAttributeArray_int64(info, name, nullptr, &size)) && size) {
      const auto list = reader.GetAttributes<int64_t>(name);
      attributes[name] = std::vector<double>(list.begin(), list.end());
    } else if (found(api.KernelInfoGetAttributeArray_float(info, name, nullptr, &size))) {
      const auto list = reader.GetAttributes<float>(name);
      attributes[name] = std::vector<double>(list.begin(), list.end());
    }
  }
  return attributes;
}

Tensor tensor_of(Ort::ConstValue value) {
  if (!value || !value.IsTensor()) refuse("every input must be a tensor");
  const auto info = value.GetTensorTypeAndShapeInfo();
  const auto type = info.GetElementType();
  const auto element = type == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT     ? ElementType::kFloat32
                       : type == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16 ? ElementType::kFloat16
                       : type == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32   ? ElementType::kInt32
                                                                       : ElementType::kOther;
  const auto shape = info.GetShape();
  return {value.GetTensorRawData(), element, static_cast<int64_t>(shape.size()), shape.data()};
}

Job job_of(const Node& node, const Ort::KernelContext& context) {
  std::vector<Tensor> inputs;
  inputs.reserve(context.GetInputCount());
  for (size_t i = 0; i < context.GetInputCount(); ++i) {
    inputs.push_back(tensor_of(context.GetInput(i)));
  }
  Job job = node.bind(inputs);
  void* buffers[kOutputCount];
  for (size_t i = 0; i < kOutputCount; ++i) {
    const int64_t shape[] = {job.batch, i == 0 ? 1 : job.recipe.max_det, job.recipe.box_width()};
    auto output = context.GetOutput(i, shape, i == 1 ? 3 : 2);
    if (!output) refuse("the node needs all of its 5 outputs");
    buffers[i] = output.GetTensorMutableRawData();
  }
  job.outputs = Outputs::at(buffers);
  return job;
}

struct OnCpu {
  static constexpr const char* kProvider = "CPUExecutionProvider";

  // Images run on the session's own intra-op threads.
  static void run(const Job& job, Ort::KernelContext& context) {
    cpu::check(job);
    if (job.batch == 1) return cpu::run(job, 0);
    struct Shared {
      const Job& job;
      std::atomic<bool> failed{false};
    } shared{job};
    const auto one_image = [](void* data, size_t image) {
      auto& state = *static_cast<Shared*>(data);
      try {
        cpu::run(state.job, static_cast<int>(image));
      } catch (const std::exception&) {
        state.failed = true;
      }
    };
    context.ParallelFor(one_image, job.batch, 0, &shared);
    if (shared.failed) throw std::bad_alloc();
  }
};

#ifdef NMSFUSE_WITH_CUDA
struct OnCuda {
  static constexpr const char* kProvider = "CUDAExecutionProvider";

  // The scratch buffer belongs to the stream, so the arena reuses it only for later work there.
  static void run(const Job& job, Ort::KernelContext& context) {
    const Ort::ConstMemoryInfo device = context.GetInput(0).GetTensorMemoryInfo();
    const OrtApi& api = Ort::GetApi();
    const std::unique_ptr<OrtAllocator, decltype(api.ReleaseAllocator)> allocator(
        context.GetAllocator(*static_cast<const OrtMemoryInfo*>(device)), api.ReleaseAllocator);
    const size_t bytes = cuda::workspace_size(job);
    void* memory = nullptr;
    Ort::ThrowOnError(
        api.KernelContext_GetScratchBuffer(context.GetOrtKernelContext(), device, bytes, &memory));
    const Ort::MemoryAllocation scratch(allocator.get(), memory, bytes);
    cuda::enqueue(job, memory, context.GetGPUComputeStream());
  }
};
#endif

template <class Device>
struct Kernel {
  const Node node;

  OrtStatus* ComputeV2(OrtKernelContext* handle) const {
    return guarded([&] {
      Ort::KernelContext context(handle);
      Device::run(job_of(node, context), context);
    });
  }
};

template <class Device>
struct Operator : Ort::CustomOpBase<Operator<Device>, Kernel<Device>, true> {
  OrtStatus* CreateKernelV2(const OrtApi&, const OrtKernelInfo* info, void** kernel) const {
    return guarded([&] { *kernel = new Kernel<Device>{Node(attributes_of(info))}; });
  }

  const char* GetName() const { return kOpType; }
  const char* GetExecutionProviderType() const { return Device::kProvider; }

  size_t GetInputTypeCount() const { return 1; }
  ONNXTensorElementDataType GetInputType(size_t) const {
    return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  }
  OrtCustomOpInputOutputCharacteristic GetInputCharacteristic(size_t) const {
    return INPUT_OUTPUT_VARIADIC;
  }
  bool GetVariadicInputHomogeneity() const { return false; }

  size_t GetOutputTypeCount() const { return kOutputCount; }
  ONNXTensorElementDataType GetOutputType(size_t index) const {
    const bool is_float = index == 1 || index == 2;
    return is_float ? ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT : ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32;
  }
};

// Sessions refer to these for as long as they live, so they are never destroyed.
OrtCustomOpDomain* domain() {
  static OrtCustomOpDomain* const instance = [] {
    Ort::CustomOpDomain operators(kDomain);
    operators.Add(new Operator<OnCpu>);
#ifdef NMSFUSE_WITH_CUDA
    operators.Add(new Operator<OnCuda>);
#endif
    return operators.release();
  }();
  return instance;
}

}  // namespace
}  // namespace nmsfuse::onnxruntime

extern "C" NMSFUSE_API OrtStatus* ORT_API_CALL RegisterCustomOps(OrtSessionOptions* options,
                                                                 const OrtApiBase* base) {
  using namespace nmsfuse::onnxruntime;
  const OrtApi* api = base->GetApi(ORT_API_VERSION);
  if (!api) {
    return base->GetApi(1)->CreateStatus(
        ORT_FAIL, "this ONNX Runtime is older than the headers that nmsfuse was built with");
  }
  Ort::InitApi(api);
  return guarded([&] { Ort::ThrowOnError(api->AddCustomOpDomain(options, domain())); });
}
