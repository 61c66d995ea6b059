#pragma once

#include <cstddef>
#include <cstdint>

namespace nmsfuse::cuda {

// Divides the caller's workspace, at any address, into aligned arrays. With a null address it
// only measures.
class Arena {
 public:
  explicit Arena(void* memory) : start_(aligned(reinterpret_cast<uintptr_t>(memory))) {}

  template <class T>
  T* take(size_t count) {
    const uintptr_t address = start_ + used_;
    used_ += aligned(count * sizeof(T));
    return reinterpret_cast<T*>(address);
  }

  size_t bytes() const { return used_ + kAlignment; }

 private:
  static constexpr size_t kAlignment = 256;
  static size_t aligned(size_t size) { return (size + kAlignment - 1) / kAlignment * kAlignment; }

  uintptr_t start_;
  size_t used_ = 0;
};

}  // namespace nmsfuse::cuda
