// The vector loops. They only find what is worth a look; exact arithmetic stays in the core.
#pragma once

#include <cstdint>

#include "core/reach.h"

namespace nmsfuse::cpu {

constexpr int kFanOut = 32;

struct alignas(64) ReachBlock {
  float x1[kFanOut], y1[kFanOut], x2[kFanOut], y2[kFanOut];
};

struct Simd {
  const char* name;

  // Writes the positions of the values above `floor`, and returns how many there are.
  int (*above)(const float* values, int count, float floor, int* positions);

  // A number of leading values that are not above `floor`: nearly all that there are.
  int (*clear_run)(const float* values, int count, float floor);

  // The first position of the largest finite value, or -1 if none is above `floor`.
  int (*best_of_row)(const float* values, int count, float floor);

  // Where a value is larger than `best`, which is at least `floor`, it and `label` are stored.
  // NaN never wins; infinity does.
  void (*raise_best)(const float* values, int count, float floor, float label, float* best,
                     float* labels);

  void (*widen)(const Half* halves, int count, float* values);

  // A bit for each entry that touches `reach`.
  uint32_t (*touching)(const ReachBlock& block, const Reach& reach);

  // The one of the first `count` entries that `reach` would enlarge least.
  int (*closest)(const ReachBlock& block, int count, const Reach& reach);
};

// What this processor can run, fastest first, ending in null.
const Simd* const* available_simd();

inline const Simd& best_simd() { return *available_simd()[0]; }

}  // namespace nmsfuse::cpu
