# cmake -S examples -B build/examples -DONNXRUNTIME_ROOT=... -DTENSORRT_ROOT=...
cmake_minimum_required(VERSION 3.22)
project(nmsfuse_examples CXX)
set(CMAKE_CXX_STANDARD 17)

find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_cxx_api.h HINTS ${ONNXRUNTIME_ROOT}
  PATH_SUFFIXES include include/onnxruntime include/onnxruntime/core/session)
find_library(ONNXRUNTIME_LIBRARY onnxruntime HINTS ${ONNXRUNTIME_ROOT} PATH_SUFFIXES lib)
if(ONNXRUNTIME_INCLUDE_DIR AND ONNXRUNTIME_LIBRARY)
  add_executable(run_onnxruntime run_onnxruntime.cpp)
  target_include_directories(run_onnxruntime SYSTEM PRIVATE "${ONNXRUNTIME_INCLUDE_DIR}")
  target_link_libraries(run_onnxruntime PRIVATE "${ONNXRUNTIME_LIBRARY}")
endif()

find_package(CUDAToolkit QUIET)
find_path(TENSORRT_INCLUDE_DIR NvInferRuntime.h HINTS ${TENSORRT_ROOT} PATH_SUFFIXES include)
find_library(TENSORRT_LIBRARY nvinfer HINTS ${TENSORRT_ROOT} PATH_SUFFIXES lib)
if(CUDAToolkit_FOUND AND TENSORRT_INCLUDE_DIR AND TENSORRT_LIBRARY)
  add_executable(run_tensorrt run_tensorrt.cpp)
  target_include_directories(run_tensorrt SYSTEM PRIVATE "${TENSORRT_INCLUDE_DIR}")
  target_link_libraries(run_tensorrt PRIVATE "${TENSORRT_LIBRARY}" CUDA::cudart_static)
endif()

# From `cmake --install` of the plugins; CMAKE_PREFIX_PATH says where.
find_package(nmsfuse QUIET)
if(CUDAToolkit_FOUND AND TARGET nmsfuse::cuda)
  add_executable(run_c_library run_c_library.cpp)
  target_link_libraries(run_c_library PRIVATE nmsfuse::cuda CUDA::cudart_static)
endif()
