// DFL (distribution focal loss) decoding: each of a box's four values is the mean of a softmax.
// The four are computed together so that the compiler can vectorise them.
#pragma once

#include "core/exponential.h"

namespace nmsfuse {

struct Sides {
  float at[4];
};

// `logits` holds each side's bins in turn. A side with a logit that is not finite gives NaN.
template <class Element>
NMSFUSE_INLINE Sides decode_dfl(const Element* logits, int64_t stride, int bins) {
  const auto read = [=](int bin) {
    const auto of = [=](int side) { return to_float(logits[(side * bins + bin) * stride]); };
    return Sides{{of(0), of(1), of(2), of(3)}};
  };
  Sides top = read(0), total{}, moment{};
  for (int bin = 1; bin < bins; ++bin) {
    const Sides next = read(bin);
    for (int side = 0; side < 4; ++side) top.at[side] = max(next.at[side], top.at[side]);
  }
  for (int bin = 0; bin < bins; ++bin) {
    const Sides next = read(bin);
    for (int side = 0; side < 4; ++side) {
      const float weight = exp_nonpositive(next.at[side] - top.at[side]) + next.at[side] * 0;
      total.at[side] += weight, moment.at[side] += weight * static_cast<float>(bin);
    }
  }
  for (int side = 0; side < 4; ++side) moment.at[side] /= total.at[side];
  return moment;
}

}  // namespace nmsfuse
