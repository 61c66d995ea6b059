#pragma once

#include <cstddef>

namespace nmsfuse::cpu {

// Gives access to thread-local buffers, so that calls allocate nothing once those have grown. The
// buffers are freed after a very large job.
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
