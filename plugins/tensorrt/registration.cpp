// The two ways in which a host finds the plugin. TensorRT's loadLibrary asks for `getCreators`.
// Triton and `trtexec --staticPlugins` only open the library, so it also registers itself.
#include "core/attributes.h"
#include "core/export.h"
#include "tensorrt/plugin.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace nmsfuse::tensorrt {
namespace {

using nvinfer1::IPluginRegistry;

// The global registry of a TensorRT library that the process has loaded already, or null.
IPluginRegistry* registry_of(const char* library) {
#ifdef _WIN32
  const HMODULE handle = GetModuleHandleA(library);
  const auto entry = handle ? GetProcAddress(handle, "getPluginRegistry") : nullptr;
#else
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  void* entry = handle ? dlsym(handle, "getPluginRegistry") : nullptr;
#endif
  return entry ? reinterpret_cast<IPluginRegistry* (*)()>(entry)() : nullptr;
}

constexpr const char* kLibraries[] = {
#ifdef _WIN32
    "nvinfer_10.dll",
    "nvinfer_11.dll",
    "nvinfer_lean_10.dll",
    "nvinfer_lean_11.dll",
#else
    "libnvinfer.so.10",      "libnvinfer.so.11",     "libnvinfer_lean.so.10",
    "libnvinfer_lean.so.11", "libtensorrt_rtx.so.1",
#endif
};

[[maybe_unused]] const bool registered_on_load = [] {
  for (const char* library : kLibraries) {
    if (IPluginRegistry* registry = registry_of(library))
      registry->registerCreator(creator(), kDomain);
  }
  return true;
}();

}  // namespace
}  // namespace nmsfuse::tensorrt

extern "C" NMSFUSE_API void setLoggerFinder(nvinfer1::ILoggerFinder* finder) {
  nmsfuse::tensorrt::set_logger_finder(finder);
}

extern "C" NMSFUSE_API nvinfer1::IPluginCreatorInterface* const* getCreators(int32_t& count) {
  static nvinfer1::IPluginCreatorInterface* const creators[] = {&nmsfuse::tensorrt::creator()};
  count = 1;
  return creators;
}
