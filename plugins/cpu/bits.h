#pragma once

#include "core/portable.h"

#ifdef _MSC_VER
#include <intrin.h>
#endif

namespace nmsfuse::cpu {

// Both need at least one bit set.
NMSFUSE_INLINE int lowest_bit(uint64_t bits) {
#ifdef _MSC_VER
  unsigned long position;
  _BitScanForward64(&position, bits);
  return static_cast<int>(position);
#else
  return __builtin_ctzll(bits);
#endif
}

NMSFUSE_INLINE int highest_bit(uint64_t bits) {
#ifdef _MSC_VER
  unsigned long position;
  _BitScanReverse64(&position, bits);
  return static_cast<int>(position);
#else
  return 63 - __builtin_clzll(bits);
#endif
}

NMSFUSE_INLINE uint32_t first_lanes(int count) {
  return static_cast<uint32_t>((uint64_t{1} << count) - 1);
}

// The address need not be valid. GCC drops a call that only prefetches, unless it is inlined.
NMSFUSE_INLINE void prefetch([[maybe_unused]] const void* base,
                             [[maybe_unused]] int64_t bytes = 0) {
#ifndef _MSC_VER
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes));
#endif
}

}  // namespace nmsfuse::cpu
