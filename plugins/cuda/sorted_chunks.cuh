// Yields an image's keys best first, in sorted chunks of at most one key for each thread. Only the
// chunks that are read get sorted.
#pragma once

#include "cuda/workspace.cuh"

namespace nmsfuse::cuda {

class SortedChunks {
 public:
  // Entries that are kNoKey are passed over. Writes to `keys` need a barrier before this.
  NMSFUSE_DEVICE SortedChunks(Key* keys, int count) : keys_(keys), count_(count), left_(count) {
    if (count > kThreads) measure_remaining();
  }

  // Gives thread i the i-th key of the next chunk, or kNoKey. Returns the chunk's size.
  NMSFUSE_DEVICE int next(Key& mine) {
    mine = kNoKey;
    if (left_ == 0) return 0;
    int size;
    if (count_ <= kThreads) {
      if (thread_id() < count_) mine = keys_[thread_id()];
      size = __syncthreads_count(mine != kNoKey);
      mine = sorted(mine, count_);
      left_ = 0;
    } else {
      const Key cut = left_ > kThreads ? find_cut() : low_;
      size = collect(cut, mine);
      mine = sorted(mine, size);
      left_ -= size;
      high_ = cut - 1;
    }
    return size;
  }

  // Drops the remaining keys for which `unwanted` holds.
  template <class Predicate>
  NMSFUSE_DEVICE void drop_if(Predicate unwanted) {
    if (left_ <= kThreads) return;
    for (int64_t i = thread_id(); i < count_; i += kThreads) {
      if (is_left(keys_[i]) && unwanted(keys_[i])) keys_[i] = kNoKey;
    }
    measure_remaining();
  }

 private:
  NMSFUSE_DEVICE bool is_left(Key key) const { return key >= low_ && key <= high_; }

  // A thread reads only its own share of the keys, so it sees its own changes with no barrier.
  template <class Visit>
  NMSFUSE_DEVICE void each_within(Key low, Key high, Visit visit) const {
#pragma unroll 4
    for (int64_t i = thread_id(); i < count_; i += kThreads) {
      const Key key = keys_[i];
      if (key >= low && key <= high) visit(key);
    }
  }

  NMSFUSE_DEVICE void measure_remaining() {
    Key low = ~kNoKey, high = kNoKey;
    int left = 0;
    each_within(low_, high_, [&](Key key) { low = min(low, key), high = max(high, key), ++left; });
    low_ = block_reduce<kThreads>(low, Min{});
    high_ = block_reduce<kThreads>(high, Max{});
    left_ = block_reduce<kThreads>(left, Sum{});
  }

  // Returns a key such that 1 to kThreads of the remaining keys are at or above it. This is a radix
  // selection with one histogram bin for each thread.
  NMSFUSE_DEVICE Key find_cut() const {
    constexpr int kBinBits = 9;
    static_assert(1 << kBinBits == kThreads);
    __shared__ int bins[kThreads];
    for (Key low = low_, high = high_;;) {
      const int shift = max(64 - __clzll(static_cast<long long>(high - low)) - kBinBits, 0);
      bins[thread_id()] = 0;
      __syncthreads();
      each_within(low, high, [&](Key key) { atomicAdd(&bins[(high - key) >> shift], 1); });
      __syncthreads();
      const int own = bins[thread_id()];
      const bool fits = block_prefix<kThreads>(own).before + own <= kThreads;
      high -= static_cast<Key>(__syncthreads_count(fits)) << shift;
      if (__syncthreads_count(fits && own > 0) > 0) return high + 1;
      // The first bin with any key holds too many, as tied scores do. Look inside it.
      low = high - min(high - low, (Key{1} << shift) - 1);
    }
  }

  NMSFUSE_DEVICE int collect(Key cut, Key& mine) const {
    __shared__ Key chunk[kThreads];
    __shared__ int size;
    __syncthreads();
    if (thread_id() == 0) size = 0;
    __syncthreads();
    each_within(cut, high_, [&](Key key) { chunk[atomicAdd(&size, 1)] = key; });
    __syncthreads();
    if (thread_id() < size) mine = chunk[thread_id()];
    return size;
  }

  // A bitonic sort of the first `size` threads' keys, in registers wherever a warp suffices.
  static NMSFUSE_DEVICE Key sorted(Key mine, int size) {
    __shared__ Key exchanged[kThreads];
    const int thread = thread_id();
    int padded = kWarp;
    while (padded < size) padded *= 2;
    for (int run = 2; run < 2 * size; run *= 2) {
      for (int apart = run / 2; apart > 0; apart /= 2) {
        Key other = kNoKey;
        if (apart >= kWarp) {
          __syncthreads();
          exchanged[thread] = mine;
          __syncthreads();
          other = exchanged[thread ^ apart];
        } else if (thread < padded) {
          other = __shfl_xor_sync(kAllLanes, mine, apart);
        }
        const bool takes_better = ((thread & apart) == 0) == ((thread & run) == 0);
        mine = takes_better ? max(mine, other) : min(mine, other);
      }
    }
    return mine;
  }

  Key* keys_;
  int count_, left_;
  Key low_ = kNoKey + 1, high_ = ~kNoKey;
};

}  // namespace nmsfuse::cuda
