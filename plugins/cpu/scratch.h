#pragma once

#include <cstddef>

namespace nmsfuse::cpu {

// Lends the calling thread's own buffers, so that calls allocate nothing once they have grown.
// After a very large job they are given back to the system.
template <class Buffers>
class Scratch {
 public:
  Scratch() : buffers_(of_this_thread()) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() {
    if (buffers_.size() > kLargeJob) buffers_ = Buffers();
  }

  Buffers& operator*() { return buffers_; }
  Buffers* operator->() { return &buffers_; }

 private:
  static constexpr size_t kLargeJob = size_t{1} << 21;

  static Buffers& of_this_thread() {
    thread_local Buffers buffers;
    return buffers;
  }

  Buffers& buffers_;
};

}  // namespace nmsfuse::cpu
