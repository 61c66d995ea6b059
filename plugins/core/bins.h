// A box's four values from a softmax over distance bins, all four side by side.
#pragma once

#include "core/portable.h"

namespace nmsfuse {

struct Sides {
  float at[4];
};

// e^x for x <= 0, to two units in the last place. Unlike expf it can be vectorised, and it rounds
// the same way on every device. What would be denormal is zero.
NMSFUSE_INLINE float softmax_weight(float x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  constexpr float kLowest = -87;
  constexpr double kLog2 = 0.6931471805599453;
  constexpr float kLog2Head = 0x1.62ep-1f, kLog2Tail = static_cast<float>(kLog2 - kLog2Head);
  x = greater(x, kLowest);
  const float shifted = x * static_cast<float>(1 / kLog2) + kRounder, twos = shifted - kRounder;
  const float r = (x - twos * kLog2Head) - twos * kLog2Tail, r2 = r * r;
  const float series =
      r + r2 * ((1.0f / 2 + r * (1.0f / 6)) +
                r2 * ((1.0f / 24 + r * (1.0f / 120)) + r2 * (1.0f / 720 + r * (1.0f / 5040))));
  const uint32_t power = (bit_cast<uint32_t>(shifted) + 127) << 23;
  return (1 + series) * bit_cast<float>(power & (0u - (x > kLowest)));
}

// `logits` holds each side's bins in turn. A side with a logit that is not finite gives NaN.
template <class Element>
NMSFUSE_INLINE Sides expected_bins(const Element* logits, int64_t stride, int bins) {
  const auto read = [=](int bin) {
    const auto of = [=](int side) { return widen(logits[(side * bins + bin) * stride]); };
    return Sides{{of(0), of(1), of(2), of(3)}};
  };
  Sides top = read(0), total{}, moment{};
  for (int bin = 1; bin < bins; ++bin) {
    const Sides next = read(bin);
    for (int side = 0; side < 4; ++side) top.at[side] = greater(next.at[side], top.at[side]);
  }
  for (int bin = 0; bin < bins; ++bin) {
    const Sides next = read(bin);
    for (int side = 0; side < 4; ++side) {
      const float weight = softmax_weight(next.at[side] - top.at[side]) + next.at[side] * 0;
      total.at[side] += weight, moment.at[side] += weight * static_cast<float>(bin);
    }
  }
  for (int side = 0; side < 4; ++side) moment.at[side] /= total.at[side];
  return moment;
}

}  // namespace nmsfuse
