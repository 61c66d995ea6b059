// An exponential that, unlike expf, can be vectorised and rounds the same way on every device.
#pragma once

#include "core/portable.h"

namespace nmsfuse {

// e^x for x <= 0, to two units in the last place.
NMSFUSE_INLINE float exp_nonpositive(float x) {
  constexpr float kLowest = -104;  // e to this rounds to zero
  constexpr double kLog2 = 0.6931471805599453;
  constexpr float kLog2Head = 0x1.62ep-1f, kLog2Tail = static_cast<float>(kLog2 - kLog2Head);
  // Adding it leaves the nearest integer in the low bits, as the exponent field of a power of two
  // that is 2^64 too large, and so never denormal.
  constexpr float kRounder = 0x1.8p23f + 127 + 64;
  x = max(x, kLowest);
  const float shifted = x * static_cast<float>(1 / kLog2) + kRounder, twos = shifted - kRounder;
  const float r = (x - twos * kLog2Head) - twos * kLog2Tail, r2 = r * r;
  const float series =
      r + r2 * ((1.0f / 2 + r * (1.0f / 6)) +
                r2 * ((1.0f / 24 + r * (1.0f / 120)) + r2 * (1.0f / 720 + r * (1.0f / 5040))));
  const float power = bit_cast<float>(bit_cast<uint32_t>(shifted) << 23);
  return (1.0f + series) * power * 0x1p-64f;
}

NMSFUSE_INLINE double exp_nonpositive(double x) { return std::exp(x); }

}  // namespace nmsfuse
