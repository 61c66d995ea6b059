// The widest vector of the instruction set that is being compiled. Only for simd_loops.cpp.
#pragma once

#include <xsimd/xsimd.hpp>

#include "core/portable.h"

// For a function whose lambdas GCC would otherwise leave as calls.
#ifdef __GNUC__
#define NMSFUSE_FLATTEN __attribute__((flatten))
#else
#define NMSFUSE_FLATTEN
#endif

namespace nmsfuse {

using Floats = xsimd::batch<float>;
constexpr int kLanes = static_cast<int>(Floats::size);

static NMSFUSE_INLINE Floats load(const float* values) { return Floats::load_unaligned(values); }

// These let the core's formulas run on vectors. On Arm a NaN stays NaN, so it exceeds no threshold.
template <>
NMSFUSE_INLINE Floats min(Floats a, Floats b) {
  return xsimd::min(b, a);
}

template <>
NMSFUSE_INLINE Floats max(Floats a, Floats b) {
  return xsimd::max(b, a);
}

template <>
NMSFUSE_INLINE Floats ratio(Floats part, Floats whole) {
#if XSIMD_WITH_NEON
  // xsimd's own division is only an estimate there.
  const Floats quotient = part.data / whole.data;
#else
  const Floats quotient = part / whole;
#endif
  return xsimd::select(whole > 0.0f, quotient, Floats(0.0f));
}

}  // namespace nmsfuse
