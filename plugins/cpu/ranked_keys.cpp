#include "cpu/ranked_keys.h"

#include <algorithm>

#include "cpu/bits.h"

namespace nmsfuse::cpu {
namespace {

constexpr size_t kShortRun = 32;
constexpr int kMostBucketBits = 11;

// This insertion sort is quadratic, but has no branch to mispredict.
void sort_short(Key* keys, size_t count) {
  for (size_t i = 1; i < count; ++i) {
    Key rising = keys[i];
    for (size_t j = i; j > 0; --j) {
      const Key above = keys[j - 1];
      keys[j] = min(above, rising);
      rising = max(above, rising);
    }
    keys[0] = rising;
  }
}

}  // namespace

void RankedKeys::sort_more() {
  if (ends_.empty()) ends_.push_back(keys_.size());
  const size_t end = ends_.back();
  ends_.pop_back();
  if (end - sorted_ > kShortRun) return bucket_sort(end);
  sort_short(&keys_[sorted_], end - sorted_);
  sorted_ = end;
}

// Splits the first run into buckets of equal width. Keys differ, so each split makes progress.
void RankedKeys::bucket_sort(size_t end) {
  Key* const run = &keys_[sorted_];
  const size_t count = end - sorted_;
  Key low = run[0], high = run[0];
  for (size_t i = 1; i < count; ++i) low = min(low, run[i]), high = max(high, run[i]);
  const int bits = min(highest_bit(count) + 1, kMostBucketBits);
  const int shift = max(highest_bit(high - low) + 1 - bits, 0);
  const auto bucket_of = [=](Key key) { return static_cast<size_t>((high - key) >> shift); };

  uint32_t starts[(1 << kMostBucketBits) + 1];
  const size_t buckets = bucket_of(low) + 1;
  std::fill_n(starts, buckets + 1, 0u);
  for (size_t i = 0; i < count; ++i) ++starts[bucket_of(run[i]) + 1];
  for (size_t b = 1; b <= buckets; ++b) starts[b] += starts[b - 1];

  // Small adjacent buckets share a run, which saves more calls than it adds comparisons.
  size_t top = ends_.size();
  ends_.resize(top + buckets + 1);
  ends_[top] = end;
  for (size_t b = buckets - 1; b > 0; --b) {
    const size_t start = sorted_ + starts[b], last = ends_[top];
    const bool cut = (start < last) & (last - sorted_ - starts[b - 1] > kShortRun / 4);
    ends_[top + 1] = start;
    top += cut;
  }
  ends_.resize(top + 1);

  if (scratch_.size() < count) scratch_.resize(count);
  for (size_t i = 0; i < count; ++i) scratch_[starts[bucket_of(run[i])]++] = run[i];
  std::copy_n(scratch_.begin(), count, run);
}

}  // namespace nmsfuse::cpu
