// One integer that orders candidates by value, then lower anchor, then lower class.
#pragma once

#include "core/portable.h"

namespace nmsfuse {

// The better candidate has the larger key. The type is the one that CUDA's atomics take.
using Key = unsigned long long;
constexpr Key kNoKey = 0;

// Maps floats to unsigned integers in the same order. Adding zero makes -0 equal to +0.
NMSFUSE_INLINE uint32_t ordered_bits(float value) {
  const auto bits = bit_cast<uint32_t>(value + 0.0f);
  return bits ^ ((0u - (bits >> 31)) | 0x80000000u);
}

NMSFUSE_INLINE Key make_key(float value, int id) {
  return Key{ordered_bits(value)} << 32 | ~static_cast<uint32_t>(id);
}

NMSFUSE_INLINE int id_of(Key key) { return static_cast<int>(~static_cast<uint32_t>(key)); }

NMSFUSE_INLINE float value_of(Key key) {
  const auto bits = static_cast<uint32_t>(key >> 32);
  return bit_cast<float>(bits ^ (((bits >> 31) - 1) | 0x80000000u));
}

// The same order for float64 values, which do not fit into one integer with an id. CPU only.
struct WideKey {
  double value = -INFINITY;  // by default it is no key, like kNoKey
  int id = 0;

  bool operator<(const WideKey& b) const { return value != b.value ? value < b.value : id > b.id; }
  bool operator>(const WideKey& b) const { return b < *this; }
  bool operator==(const WideKey& b) const { return value == b.value && id == b.id; }
  bool operator!=(const WideKey& b) const { return !(*this == b); }
};

inline WideKey make_key(double value, int id) { return {value, id}; }
inline int id_of(WideKey key) { return key.id; }
inline double value_of(WideKey key) { return key.value; }

template <class Real>
using KeyFor = std::conditional_t<std::is_same_v<Real, double>, WideKey, Key>;

}  // namespace nmsfuse
