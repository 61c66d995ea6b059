// Stands in for CUDA's header, so that the real kernel source runs on a CPU. Blocks run one after
// another, and each thread is a fiber that runs until it has to wait for others.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __grid_constant__
#define __launch_bounds__(...)

struct dim3 {
  unsigned x, y;
  dim3(unsigned columns = 1, unsigned rows = 1) : x(columns), y(rows) {}
};

extern dim3 threadIdx, blockIdx;

using cudaStream_t = struct CUstream_st*;
using cudaEvent_t = struct CUevent_st*;
enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure };

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

namespace emulator {

// Seed 0 runs threads first to last, 1 last to first, and any other in shuffled orders.
void set_order(unsigned seed);
int launches();

cudaError_t run(dim3 blocks, unsigned threads, const std::function<void()>& kernel);
int block_barrier(bool flag);
// Waits for all 32 lanes, and returns the value that each of them passed.
const uint64_t* warp_exchange(uint64_t value);
void pause();

template <class T>
T from_lane(T value, unsigned lane) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  std::memcpy(&value, warp_exchange(bits) + lane, sizeof value);
  return value;
}

template <class T, class Change>
T atomically(T* address, Change change) {
  const T old = *address;
  *address = change(old);
  return old;
}

}  // namespace emulator

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  return emulator::run(config->gridDim, config->blockDim.x, [&] { kernel(arguments...); });
}

inline const char* cudaGetErrorString(cudaError_t) {
  return "threads wait for each other for ever";
}

inline void __syncthreads() { emulator::block_barrier(false); }
inline int __syncthreads_count(bool flag) { return emulator::block_barrier(flag); }
inline void __syncwarp() { emulator::warp_exchange(0); }
inline void __nanosleep(unsigned) { emulator::pause(); }

inline unsigned __ballot_sync(unsigned, bool flag) {
  const uint64_t* flags = emulator::warp_exchange(flag);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned(flags[lane]) << lane;
  return bits;
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int mask) {
  return emulator::from_lane(value, threadIdx.x % 32 ^ mask);
}

template <class T>
T __shfl_up_sync(unsigned, T value, unsigned apart) {
  const unsigned lane = threadIdx.x % 32;
  return emulator::from_lane(value, lane >= apart ? lane - apart : lane);
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __clzll(long long bits) { return bits ? __builtin_clzll(bits) : 64; }

template <class T>
T atomicAdd(T* address, T value) {
  return emulator::atomically(address, [=](T old) { return old + value; });
}

template <class T>
T atomicOr(T* address, T value) {
  return emulator::atomically(address, [=](T old) { return old | value; });
}

template <class T>
T atomicMax(T* address, T value) {
  return emulator::atomically(address, [=](T old) { return old > value ? old : value; });
}
