// Remembers, for each place and size, the kept box that last mattered there. Most boxes are
// duplicates, and trying that one first settles them with no search. Only speed depends on it.
#pragma once

#include <vector>

#include "core/shapes.h"
#include "cpu/bits.h"

namespace nmsfuse::cpu {

class Hints {
 public:
  struct Hint {
    int group = -1;
    int slot = 0;
  };

  void restart(size_t boxes) {
    const int bits = clamped(highest_bit(boxes | 1), 4, 18);
    shift_ = 32 - bits;
    hints_.assign(size_t{1} << bits, Hint{});
  }

  template <class Real>
  NMSFUSE_INLINE Hint& at(int group, const Upright<Real>& box) {
    return at(group, float(box.x1), float(box.y1), float(box.x2 - box.x1));
  }

  template <class Real>
  NMSFUSE_INLINE Hint& at(int group, const Rotated<Real>& box) {
    return at(group, float(box.x), float(box.y), float(box.width));
  }

 private:
  // A cell's side is the power of two just above the width. Adding a large number leaves the
  // cell's number in the low bits, with no conversion that could overflow.
  NMSFUSE_INLINE Hint& at(int group, float x, float y, float width) {
    const float large = bit_cast<float>(bit_cast<uint32_t>(width) & 0x7f800000u) * 0x1.8p24f;
    const auto column = bit_cast<uint32_t>(x + large), row = bit_cast<uint32_t>(y + large);
    return hints_[(column * 0x9e3779b1u + (row + (uint32_t(group) << 12)) * 0x85ebca77u) >> shift_];
  }

  std::vector<Hint> hints_;
  int shift_ = 0;
};

}  // namespace nmsfuse::cpu
