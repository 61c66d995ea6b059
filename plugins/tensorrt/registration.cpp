// The two ways in which a host finds the plugin. TensorRT's loadLibrary asks for `getCreators`.
// Triton and LD_PRELOAD only open the library, so it also registers itself when it is opened.
#include <cstring>
#include <functional>
#include <string>
#include <utility>

#include "core/attributes.h"
#include "core/export.h"
#include "tensorrt/plugin.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace nmsfuse::tensorrt {

using nvinfer1::IPluginCreatorInterface;

// TensorRT 11 took IPluginV2's four methods out of IPluginRegistry, which moved all the others.
// This is its layout, so that a library built with 10's headers does not crash there. It has
// linkage, or the compiler would conclude that nothing implements it.
class RegistryOf11 {
 public:
  virtual ~RegistryOf11() = default;
  virtual void setErrorRecorder() = 0;
  virtual void getErrorRecorder() = 0;
  virtual void isParentSearchEnabled() = 0;
  virtual void setParentSearchEnabled() = 0;
  virtual void loadLibrary() = 0;
  virtual void deregisterLibrary() = 0;
  virtual bool registerCreator(IPluginCreatorInterface&, const char*) = 0;
  virtual IPluginCreatorInterface* const* getAllCreators(int32_t*) const = 0;
  virtual void getCreator() = 0;
  virtual bool deregisterCreator(const IPluginCreatorInterface&) = 0;
};

namespace {

// The global registry of a TensorRT library, or null. Only with `load` is the library opened.
void* registry_of(const std::string& library, int major, bool load) {
#ifdef _WIN32
  const std::string name = library + "_" + std::to_string(major) + ".dll";
  const HMODULE handle = load ? LoadLibraryA(name.c_str()) : GetModuleHandleA(name.c_str());
  const auto entry = handle ? GetProcAddress(handle, "getPluginRegistry") : nullptr;
#else
  const std::string name = "lib" + library + ".so." + std::to_string(major);
  void* handle = dlopen(name.c_str(), RTLD_LAZY | (load ? 0 : RTLD_NOLOAD));
  void* entry = handle ? dlsym(handle, "getPluginRegistry") : nullptr;
#endif
  return entry ? reinterpret_cast<void* (*)()>(entry)() : nullptr;
}

bool is_ours(IPluginCreatorInterface& other) {
  if (std::strcmp(other.getInterfaceInfo().kind, creator().getInterfaceInfo().kind)) return false;
  const auto& same_kind = static_cast<nvinfer1::IPluginCreatorV3One&>(other);
  return !std::strcmp(same_kind.getPluginName(), kOpType) &&
         !std::strcmp(same_kind.getPluginNamespace(), kDomain);
}

using Withdrawal = std::function<void()>;

// An engine's embedded copy of this library may find another copy registered already.
template <class Registry>
Withdrawal register_in(void* handle) {
  auto* registry = static_cast<Registry*>(handle);
  int32_t count = 0;
  IPluginCreatorInterface* const* others = registry->getAllCreators(&count);
  for (int i = 0; others && i < count; ++i) {
    if (is_ours(*others[i])) return {};
  }
  if (!registry->registerCreator(creator(), kDomain)) return {};
  return [registry] { registry->deregisterCreator(creator()); };
}

Withdrawal register_on_load() {
  for (const char* library : {"nvinfer", "nvinfer_lean"}) {
    if (void* registry = registry_of(library, NV_TENSORRT_MAJOR, false)) {
      return register_in<nvinfer1::IPluginRegistry>(registry);
    }
    if (void* registry = registry_of(library, 11, false))
      return register_in<RegistryOf11>(registry);
  }
  // A preloaded library comes before the TensorRT that its host will open.
  void* registry = registry_of("nvinfer", NV_TENSORRT_MAJOR, true);
  return registry ? register_in<nvinfer1::IPluginRegistry>(registry) : Withdrawal{};
}

Withdrawal withdraw = register_on_load();

}  // namespace
}  // namespace nmsfuse::tensorrt

extern "C" NMSFUSE_API void setLoggerFinder(nvinfer1::ILoggerFinder* finder) {
  nmsfuse::tensorrt::set_logger_finder(finder);
}

extern "C" NMSFUSE_API nvinfer1::IPluginCreatorInterface* const* getCreators(int32_t& count) {
  using namespace nmsfuse::tensorrt;
  // loadLibrary is about to register the creator, and fails if it is there already.
  if (withdraw) std::exchange(withdraw, nullptr)();
  static nvinfer1::IPluginCreatorInterface* const creators[] = {&creator()};
  count = 1;
  return creators;
}
