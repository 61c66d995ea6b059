// Larger input is refused. nmsfuse.spec.limits has the same limits.
#pragma once

#include <cstdint>

namespace nmsfuse {

constexpr int kMaxScores = INT32_MAX;  // anchors x classes, per image
constexpr int kMaxDet = 1 << 20;
constexpr int kMaxClasses = 1 << 20;
constexpr int kMaxBatch = 65535;
constexpr int kMaxLevels = 16;
constexpr int kMaxBins = 64;

}  // namespace nmsfuse
