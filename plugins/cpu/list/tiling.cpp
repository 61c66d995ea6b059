#include "cpu/list/tiling.h"

#include <algorithm>
#include <numeric>

#include "cpu/bits.h"

namespace nmsfuse::cpu {
namespace {

constexpr int kShortRun = 4 * kFanOut;
// A longer run does not fit the cache, so it is first cut into few parts, which do.
constexpr int kLongRun = 1 << 17;
constexpr int kPartsOfLongRun = 64;
constexpr int kEntriesInCell = 4;
constexpr int kMostRows = 255;
static_assert(kLongRun / kEntriesInCell <= UINT16_MAX && kMostRows * kMostRows <= UINT16_MAX);

struct Range {
  float low = INFINITY, high = -INFINITY;

  float extent() const { return clamped(high - low, 0.0f, FLT_MAX); }
};

// The grid's rows are about one leaf thick, and are cut finely along the longest axis. Boxes
// outside the sample's range fall into the outer cells, so a few outliers do not coarsen the grid.
Grid grid_for(const Entries& entries, float size_scale, bool samples_all) {
  Range ranges[Grid::kAxes];
  const int samples = samples_all ? entries.size : 24 + entries.size / 128;
  for (int i = 0; i < samples; ++i) {
    // Golden-ratio steps avoid aliasing with any period in the list's order.
    const auto sample = static_cast<int>(uint64_t{i * 0x9e3779b9u} * entries.size >> 32);
    const Grid::Place place = Grid::place_of(entries.boxes[samples_all ? i : sample], size_scale);
    for (int axis = 0; axis < Grid::kAxes; ++axis) {
      if (!is_finite(place.at[axis])) continue;
      ranges[axis] = {min(place.at[axis], ranges[axis].low),
                      max(place.at[axis], ranges[axis].high)};
    }
  }
  int axes[] = {0, 1, 2};
  std::sort(axes, axes + 3, [&](int a, int b) { return ranges[a].extent() > ranges[b].extent(); });

  // The side of a cube that holds two leaves. An axis shorter than that does not count.
  const double length = ranges[axes[0]].extent() * (2.0 * kFanOut) / entries.size;
  const double area = length * ranges[axes[1]].extent();
  const double volume = area * ranges[axes[2]].extent();
  double side = max(length, std::sqrt(area));
  if (ranges[axes[2]].extent() > side) side = std::cbrt(volume);

  Grid grid{size_scale, {}};
  const auto cut = [&](int axis, int cells, int stride) {
    grid.axes[axis] = {ranges[axis].low, ratio<float>(cells, ranges[axis].extent()),
                       static_cast<float>(cells - 1), stride};
  };
  const auto rows_along = [&](int axis) {
    return static_cast<int>(clamped<double>(ranges[axis].extent() / side + 0.5, 1, kMostRows));
  };
  const int rows = rows_along(axes[1]), layers = rows_along(axes[2]);
  const int wanted = entries.size > kLongRun ? kPartsOfLongRun : entries.size / kEntriesInCell;
  grid.rows = rows * layers;
  grid.columns = max(wanted / grid.rows, 1);
  cut(axes[0], grid.columns, 1);
  cut(axes[1], rows, grid.columns);
  cut(axes[2], layers, grid.columns * rows);
  return grid;
}

void copy(const Entries& entries, EntryStore& store) {
  std::copy_n(entries.boxes, entries.size, store.boxes());
  std::copy_n(entries.scores, entries.size, store.scores());
  if (entries.ids) {
    std::copy_n(entries.ids, entries.size, store.ids());
  } else {
    std::iota(store.ids(), store.ids() + entries.size, 0);
  }
}

template <bool kFetchesAhead>
void scatter(const Entries& entries, const uint16_t* cells, int* starts, EntryStore& sorted) {
  const auto [boxes, scores, ids, size] = entries;
  Box* const to_boxes = sorted.boxes();
  float* const to_scores = sorted.scores();
  int* const to_ids = sorted.ids();
  for (int i = 0; i < size; ++i) {
    const int position = starts[cells[i]]++;
    if constexpr (kFetchesAhead) {
      // The hardware prefetcher follows only a few streams.
      prefetch(boxes + i, 2048);
      prefetch(to_boxes + position, 64), prefetch(to_scores + position, 32);
      prefetch(to_ids + position, 32);
    }
    to_boxes[position] = boxes[i];
    to_scores[position] = scores[i];
    to_ids[position] = ids ? ids[i] : i;
  }
}

}  // namespace

void Tiler::sort(const Simd& simd, const Entries& entries, const BoxShrinker& shrinker,
                 EntryStore& sorted, EntryStore& scratch) {
  sorted.reserve(entries.size);
  if (entries.size <= kShortRun) return copy(entries, sorted);
  if (cells_.size() < size_t(entries.size)) cells_.resize(entries.size);
  runs_.clear();
  bucket_sort(simd, entries, shrinker, {0, entries.size, false, false}, sorted);
  while (!runs_.empty()) {
    const Run run = runs_.back();
    runs_.pop_back();
    scratch.reserve(run.size);
    copy({sorted.boxes() + run.first, sorted.scores() + run.first, sorted.ids() + run.first,
          run.size},
         scratch);
    bucket_sort(simd, scratch.first(run.size), shrinker, run, sorted);
  }
}

// A counting sort by cell.
void Tiler::bucket_sort(const Simd& simd, const Entries& entries, const BoxShrinker& shrinker,
                        const Run& run, EntryStore& sorted) {
  const Grid grid = grid_for(entries, shrinker.side_scale(), run.samples_all);
  const int size = entries.size;
  uint16_t* const cells = cells_.data();
  simd.locate(entries.boxes, size, grid, cells);
  starts_.assign(grid.rows * grid.columns, 0);
  int* const starts = starts_.data();
  for (int i = 0; i < size; ++i) ++starts[cells[i]];

  // Every other row runs backwards, so that each begins where the last one ended.
  int next = run.first;
  for (int row = 0; row < grid.rows; ++row) {
    const bool backwards = run.backwards != (row % 2 == 1);
    const int step = backwards ? -1 : 1;
    int* start = starts + row * grid.columns + (backwards ? grid.columns - 1 : 0);
    for (int column = 0; column < grid.columns; ++column) {
      const int count = start[column * step];
      if (count > kShortRun && !(run.samples_all && count == size)) {
        runs_.push_back({next, count, backwards, !run.samples_all && count > size / 2});
      }
      start[column * step] = next;
      next += count;
    }
  }

  (size > kLongRun ? scatter<true> : scatter<false>)(entries, cells, starts, sorted);
}

}  // namespace nmsfuse::cpu
