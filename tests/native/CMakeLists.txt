set(plugins "${PROJECT_SOURCE_DIR}/plugins")

# The real kernel source, compiled as C++ against the emulator's cuda_runtime.h.
set(kernels "${plugins}/cuda/nms.cu" "${plugins}/cuda/list_nms.cu")
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "-xc++")
add_library(emulated_kernels OBJECT ${kernels} emulator/scheduler.cpp)
target_include_directories(emulated_kernels PUBLIC emulator)
target_compile_options(emulated_kernels PRIVATE -Wno-unknown-pragmas -fno-strict-aliasing
  -fcf-protection=none)
target_link_libraries(emulated_kernels PUBLIC nmsfuse_core)

if(TARGET nmsfuse_cpu)
  add_executable(fuzz fuzz.cpp)
  target_link_libraries(fuzz PRIVATE emulated_kernels nmsfuse_cpu)
endif()

add_library(emulated_cuda MODULE "${plugins}/cuda/c_api.cpp")
target_link_libraries(emulated_cuda PRIVATE emulated_kernels)

if(TENSORRT_INCLUDE_DIR)
  add_library(emulated_tensorrt MODULE "${plugins}/tensorrt/fields.cpp"
    "${plugins}/tensorrt/plugin.cpp" "${plugins}/tensorrt/registration.cpp")
  target_link_libraries(emulated_tensorrt PRIVATE emulated_kernels ${CMAKE_DL_LIBS})
  target_include_directories(emulated_tensorrt SYSTEM PRIVATE "${TENSORRT_INCLUDE_DIR}")

  add_library(tensorrt_harness MODULE tensorrt_harness.cpp)
  target_link_libraries(tensorrt_harness PRIVATE nmsfuse_flags ${CMAKE_DL_LIBS})
  target_include_directories(tensorrt_harness SYSTEM PRIVATE emulator "${TENSORRT_INCLUDE_DIR}")
endif()
