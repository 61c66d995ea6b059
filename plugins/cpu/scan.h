#pragma once

#include <vector>

#include "core/image.h"
#include "cpu/simd.h"

namespace nmsfuse::cpu {

struct ScanBuffers {
  std::vector<float> values;
  std::vector<uint8_t> is_initialized;
};

// Reads an image's scores once, in their own layout, and appends a key for each candidate.
void scan(const Image<float>& image, const Simd& simd, std::vector<Key>& keys,
          ScanBuffers& buffers);

// The float64 scan is a scalar loop.
void scan(const Image<double>& image, const Simd&, std::vector<WideKey>& keys, ScanBuffers&);

}  // namespace nmsfuse::cpu
