// Compiled once for each instruction set, as the table named by NMSFUSE_SIMD. Call nothing here
// that is not inlined: the linker could hand this copy of it to a processor that cannot run it.
#include <xsimd/xsimd.hpp>

#include "cpu/bits.h"
#include "cpu/simd.h"

namespace nmsfuse::cpu {
namespace {

using Floats = xsimd::batch<float>;
constexpr int kLanes = static_cast<int>(Floats::size);

NMSFUSE_INLINE Floats load(const float* values) { return Floats::load_unaligned(values); }

int above(const float* values, int count, float floor, int* positions) {
  const Floats floors(floor);
  int found = 0, i = 0;
  const auto note = [&](uint64_t bits) {
    for (; bits; bits &= bits - 1) positions[found++] = i + lowest_bit(bits);
  };
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    const auto a = load(values + i) > floors, b = load(values + i + kLanes) > floors;
    const auto c = load(values + i + 2 * kLanes) > floors;
    const auto d = load(values + i + 3 * kLanes) > floors;
    if (xsimd::none((a | b) | (c | d))) continue;
    note(a.mask() | b.mask() << kLanes | c.mask() << 2 * kLanes | d.mask() << 3 * kLanes);
  }
  for (; i + kLanes <= count; i += kLanes) note((load(values + i) > floors).mask());
  for (; i < count; ++i) note(values[i] > floor);
  return found;
}

int best_of_row(const float* values, int count, float floor) {
  if (count >= kLanes) {
    // The last vector overlaps the one before it, which a maximum does not mind.
    const auto start = [&](int i) { return lesser(i, count - kLanes); };
    Floats best(floor);
    for (int i = 0; i < count; i += kLanes) {
      const Floats next = load(values + start(i));
      best = xsimd::select(next > best, next, best);
    }
    if (xsimd::none(best > Floats(floor))) return -1;
    const float top = xsimd::reduce_max(best);
    for (int i = 0; is_finite(top); i += kLanes) {
      const uint64_t bits = (load(values + start(i)) == Floats(top)).mask();
      if (bits) return start(i) + lowest_bit(bits);
    }
  }
  int position = -1;
  for (int i = 0; i < count; ++i) {
    if (values[i] > floor && is_finite(values[i])) floor = values[i], position = i;
  }
  return position;
}

void raise_best(const float* rows, int64_t row_stride, int row_count, int first_row, int count,
                float* best, float* best_row) {
  // Reading the last row again changes nothing, and gives the inner loop a fixed length.
  const float* row[kRowsAtOnce];
  float number[kRowsAtOnce];
  for (int r = 0; r < kRowsAtOnce; ++r) {
    row[r] = rows + lesser(r, row_count - 1) * row_stride;
    number[r] = static_cast<float>(first_row + r);
  }
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    Floats top = load(best + i), top_row = load(best_row + i);
    for (int r = 0; r < kRowsAtOnce; ++r) {
      const Floats next = load(row[r] + i);
      const auto wins = next > top;
      top = xsimd::select(wins, next, top);
      top_row = xsimd::select(wins, Floats(number[r]), top_row);
    }
    top.store_unaligned(best + i);
    top_row.store_unaligned(best_row + i);
  }
  for (; i < count; ++i) {
    for (int r = 0; r < row_count; ++r) {
      if (row[r][i] > best[i]) best[i] = row[r][i], best_row[i] = number[r];
    }
  }
}

void widen_all(const Half* halves, int count, float* values) {
  int i = 0;
#if XSIMD_WITH_AVX2
  for (; i + 8 <= count; i += 8) {
    const __m128i eight = _mm_loadu_si128(reinterpret_cast<const __m128i*>(halves + i));
    _mm256_storeu_ps(values + i, _mm256_cvtph_ps(eight));
  }
#endif
  for (; i < count; ++i) values[i] = widen(halves[i]);
}

uint32_t touching(const ReachBlock& block, const Reach& reach) {
  const Floats x1(reach.x1), y1(reach.y1), x2(reach.x2), y2(reach.y2);
  uint64_t bits = 0;
  for (int i = 0; i < kFanOut; i += kLanes) {
    const auto in_x = (load(block.x1 + i) <= x2) & (x1 <= load(block.x2 + i));
    const auto in_y = (load(block.y1 + i) <= y2) & (y1 <= load(block.y2 + i));
    bits |= (in_x & in_y).mask() << i;
  }
  return static_cast<uint32_t>(bits);
}

int closest(const ReachBlock& block, int count, const Reach& reach) {
  // Growth of the perimeter; of several entries that hold the reach already, the smallest.
  float merit[kFanOut];
  const Floats none(0.0f);
  for (int i = 0; i < kFanOut; i += kLanes) {
    const Floats x1 = load(block.x1 + i), y1 = load(block.y1 + i);
    const Floats x2 = load(block.x2 + i), y2 = load(block.y2 + i);
    const Floats growth = xsimd::max(x1 - reach.x1, none) + xsimd::max(reach.x2 - x2, none) +
                          xsimd::max(y1 - reach.y1, none) + xsimd::max(reach.y2 - y2, none);
    (((x1 - x2) + (y1 - y2)) * 0.01f - growth).store_unaligned(merit + i);
  }
  return greater(best_of_row(merit, count, -INFINITY), 0);
}

}  // namespace

extern const Simd NMSFUSE_SIMD;
const Simd NMSFUSE_SIMD = {
    Floats::arch_type::name(), above, best_of_row, raise_best, widen_all, touching, closest};

}  // namespace nmsfuse::cpu
