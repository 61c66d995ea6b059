#include <array>
#include <xsimd/xsimd.hpp>

#include "cpu/simd.h"

namespace nmsfuse::cpu {

extern const Simd simd_baseline, simd_avx2, simd_avx512;

const Simd* const* available_simd() {
  static const auto tables = [] {
    std::array<const Simd*, 4> found{};
    auto next = found.begin();
#if XSIMD_WITH_SSE2
    const auto processor = xsimd::available_architectures();
    if (processor.avx512bw) *next++ = &simd_avx512;
    if (processor.avx2) *next++ = &simd_avx2;
#endif
    *next = &simd_baseline;
    return found;
  }();
  return tables.data();
}

}  // namespace nmsfuse::cpu
