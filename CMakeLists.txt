cmake_minimum_required(VERSION 3.22)
project(nmsfuse VERSION 0.1.0 LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

# ON makes a part that cannot be built an error. AUTO builds it where its tools are found.
set(NMSFUSE_CUDA AUTO CACHE STRING "The CUDA kernels and their C library: ON, OFF or AUTO")
set(NMSFUSE_TENSORRT AUTO CACHE STRING "The TensorRT plugin: ON, OFF or AUTO")
set(NMSFUSE_ONNXRUNTIME AUTO CACHE STRING "The ONNX Runtime library: ON, OFF or AUTO")
option(NMSFUSE_PYTHON "The Python extension" OFF)
option(NMSFUSE_WERROR "Treat compiler warnings as errors" OFF)
option(NMSFUSE_TESTS "The CUDA emulator and the test harnesses" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

include(plugins/cmake/dependencies.cmake)
add_subdirectory(plugins)
if(NMSFUSE_TESTS)
  add_subdirectory(tests/native)
endif()
