// From the scan's scattered slots to one list of an image's keys.
#pragma once

#include "cuda/slabs.cuh"

namespace nmsfuse::cuda {

// Each thread finds its keys' tiles by bisection, so that a crowded tile is shared out evenly.
NMSFUSE_DEVICE int gather_keys(const Tile* tiles, int tile_count, const Key* slots, Key* keys) {
  __shared__ int starts[kThreads], sources[kThreads];
  int count = 0;
  for (int done = 0; done < tile_count; done += kThreads) {
    const Tile tile = thread_id() < tile_count - done ? tiles[done + thread_id()] : Tile{0, 0};
    const Prefix place = block_prefix<kThreads>(tile.count);
    starts[thread_id()] = place.before;
    sources[thread_id()] = tile.first;
    __syncthreads();
    for (int64_t i = thread_id(); i < place.total; i += kThreads) {
      int owner = 0;
#pragma unroll
      for (int step = kThreads / 2; step > 0; step /= 2) {
        if (starts[owner + step] <= i) owner += step;
      }
      keys[count + i] = slots[sources[owner] + (i - starts[owner])];
    }
    count += place.total;
  }
  __syncthreads();
  return count;
}

template <class Shape>
NMSFUSE_DEVICE void keep_top_k(const Image& image, Desk<Shape>& desk) {
  const int top_k = image.recipe.top_k;
  Slabs slabs(desk.keys, desk.count);
  int admitted = 0;
  for (Key key; admitted < top_k && slabs.next(key) > 0;) {
    Candidate<Shape> candidate;
    const bool valid = key != kNoKey && image.load(key, candidate);
    const Prefix place = block_prefix<kThreads>(valid);
    if (valid && place.before < top_k - admitted) desk.spare[admitted + place.before] = key;
    admitted += lesser(place.total, top_k - admitted);
  }
  __syncthreads();
  Key* const best = desk.spare;
  desk.spare = desk.keys, desk.keys = best, desk.count = admitted;
}

}  // namespace nmsfuse::cuda
