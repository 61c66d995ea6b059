// Vector loops over scores. Only simd_loops.cpp includes this, and simd.h documents each loop.
#pragma once

#include "cpu/bits.h"
#include "cpu/simd.h"
#include "cpu/vectors.h"

namespace nmsfuse::cpu {
namespace {

static_assert(4 * kLanes <= Maxima::kPage);

// Where `next` is NaN this is `best`, or on Arm NaN. So NaN never hides a larger value, provided
// that the result is tested with `all(result <= limit)`.
NMSFUSE_INLINE Floats running_max(Floats best, Floats next) { return xsimd::max(best, next); }

NMSFUSE_INLINE bool none_of_four_above(const float* values, Floats thresholds) {
  // The processor's own prefetcher stops at the end of each page.
  for (int line = 0; line < 4 * kLanes; line += 16) prefetch(values + line, 1536);
  const Floats first = running_max(running_max(thresholds, load(values)), load(values + kLanes));
  const Floats second =
      running_max(running_max(thresholds, load(values + 2 * kLanes)), load(values + 3 * kLanes));
  return xsimd::all(running_max(first, second) <= thresholds);
}

// Advances `i` four vectors at a time. Returns true at four that may hold a value above the
// threshold, and false when fewer than four are left.
NMSFUSE_INLINE bool find_above(const float* values, int count, Floats thresholds, int& i) {
  const float *next = values + i, *const end = next + (count - i) / (4 * kLanes) * (4 * kLanes);
  while (next != end && none_of_four_above(next, thresholds)) next += 4 * kLanes;
  i = static_cast<int>(next - values);
  return next != end;
}

// Returns 1 to kLanes. A vector that straddles two cache lines is slower to load.
NMSFUSE_INLINE int steps_to_alignment(const float* values) {
  return kLanes - static_cast<int>(reinterpret_cast<uintptr_t>(values) / sizeof(float) % kLanes);
}

int above(const float* values, int count, float threshold, int* positions) {
  const Floats thresholds(threshold);
  int found = 0, i = 0;
  const auto bits_at = [&](int vector) {
    return (load(values + i + vector * kLanes) > thresholds).mask() << vector * kLanes;
  };
  const auto note = [&](uint64_t bits) {
    for (; bits; bits &= bits - 1) positions[found++] = i + lowest_bit(bits);
  };
  if (count >= kLanes) {
    note(bits_at(0) & first_lanes(steps_to_alignment(values)));
    i = steps_to_alignment(values);
  }
  for (; find_above(values, count, thresholds, i); i += 4 * kLanes) {
    note(bits_at(0) | bits_at(1) | bits_at(2) | bits_at(3));
  }
  for (; i + kLanes <= count; i += kLanes) note(bits_at(0));
  if (count >= kLanes) {
    note((load(values + count - kLanes) > thresholds).mask() >> (kLanes - (count - i)));
  } else {
    for (; i < count; ++i) note(values[i] > threshold);
  }
  return found;
}

int skip_below(const float* values, int count, float threshold) {
  if (count < kLanes || xsimd::any(load(values) > threshold)) return 0;
  int i = steps_to_alignment(values);
  find_above(values, count, Floats(threshold), i);
  return i;
}

int best_of_row(const float* values, int count, float threshold) {
  if (count >= kLanes) {
    // The last vector overlaps the one before it, which does not change a maximum.
    const auto start = [&](int i) { return min(i, count - kLanes); };
    Floats best(threshold);
    for (int i = 0; i < count; i += kLanes) best = running_max(best, load(values + start(i)));
    if (xsimd::all(best <= Floats(threshold))) return -1;
    if (xsimd::all(best <= Floats(FLT_MAX))) {
      const Floats top(xsimd::reduce_max(best));
      int position = 0;
      for (int i = (count - 1) / kLanes * kLanes; i >= 0; i -= kLanes) {
        const uint64_t bits = (load(values + start(i)) == top).mask();
        const int here = start(i) + lowest_bit(bits | uint64_t{1} << kLanes);
        position = bits ? here : position;
      }
      return position;
    }
  }
  int position = -1;
  for (int i = 0; i < count; ++i) {
    if (values[i] > threshold && is_finite(values[i])) threshold = values[i], position = i;
  }
  return position;
}

void update_maxima(const float* values, int count, float threshold, float label,
                   const Maxima& maxima) {
  const Floats thresholds(threshold);
  float *const best = maxima.best, *const labels = maxima.labels;
  const auto initialize = [=, is_initialized = maxima.is_initialized](int i) {
    const int page = i / Maxima::kPage;
    if (is_initialized[page]) return;
    is_initialized[page] = true;
    for (int j = 0; j < Maxima::kPage; j += kLanes) {
      thresholds.store_unaligned(best + page * Maxima::kPage + j);
    }
  };
  const auto update = [=](int first, int vectors) {
    initialize(first), initialize(first + vectors * kLanes - 1);
    for (int i = first; vectors > 0; --vectors, i += kLanes) {
      const Floats next = load(values + i), top = load(best + i);
      const auto wins = next > top;
      xsimd::select(wins, next, top).store_unaligned(best + i);
      xsimd::select(wins, Floats(label), load(labels + i)).store_unaligned(labels + i);
    }
  };
  const auto try_at = [=](int i) {
    if (xsimd::any(load(values + i) > thresholds)) update(i, 1);
  };
  if (count < kLanes) {
    initialize(0);
    for (int i = 0; i < count; ++i) {
      if (values[i] > best[i]) best[i] = values[i], labels[i] = label;
    }
    return;
  }
  // Updating twice changes nothing, so the first and last vectors overlap the aligned ones between.
  try_at(0);
  int i = steps_to_alignment(values);
  for (; find_above(values, count, thresholds, i); i += 4 * kLanes) update(i, 4);
  for (; i < count; i += kLanes) try_at(min(i, count - kLanes));
}

void halves_to_floats(const Half* halves, int count, float* values) {
  int i = 0;
#if XSIMD_WITH_AVX2
  for (; i + 8 <= count; i += 8) {
    const __m128i eight = _mm_loadu_si128(reinterpret_cast<const __m128i*>(halves + i));
    _mm256_storeu_ps(values + i, _mm256_cvtph_ps(eight));
  }
#endif
  for (; i < count; ++i) values[i] = half_to_float(halves[i]);
}

}  // namespace
}  // namespace nmsfuse::cpu
