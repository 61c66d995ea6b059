#include "cpu/list/nms.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "cpu/list/local_maximum_nms.h"
#include "cpu/ranked_keys.h"
#include "cpu/scratch.h"

namespace nmsfuse::cpu {
namespace {

struct Buffers {
  LocalMaximumBuffers search;
  std::vector<int> groups, members, ends;
  RankedKeys kept;

  size_t size() const { return max(search.sorted.capacity(), members.size()); }
};

// Fills `members` with the list's positions, one group after another, and `ends` with their ends.
void sort_by_group(const BoxList& list, Buffers& buffers) {
  constexpr int kSmallIds = 1024;
  std::unordered_map<int64_t, int> large;
  std::vector<int>&groups = buffers.groups, &ends = buffers.ends;
  groups.resize(list.size);
  int highest = 0;
  for (int i = 0; i < list.size; ++i) {
    const int64_t id = list.group(i);
    const int unused = kSmallIds + static_cast<int>(large.size());
    groups[i] = id >= 0 && id < kSmallIds ? int(id) : large.try_emplace(id, unused).first->second;
    highest = max(highest, groups[i]);
  }
  ends.assign(size_t(highest) + 1, 0);
  for (const int group : groups) ++ends[group];
  std::exclusive_scan(ends.begin(), ends.end(), ends.begin(), 0);
  buffers.members.resize(list.size);
  for (int i = 0; i < list.size; ++i) buffers.members[ends[groups[i]]++] = i;
}

std::vector<int64_t> best_first(const BoxList& list, RankedKeys& keys) {
  std::vector<int64_t> order(keys.size());
  for (size_t i = 0; i < order.size(); ++i) order[i] = id_of(keys.ranked(i));
  // The keys hold float32 scores, so float64 scores that round to the same one are sorted again.
  for (size_t first = 0, end = 0; list.scores.is_double && first < order.size(); first = end) {
    while (end < order.size() && keys.ranked(end) >> 32 == keys.ranked(first) >> 32) ++end;
    if (end - first == 1) continue;
    std::sort(order.begin() + first, order.begin() + end,
              [&](int64_t a, int64_t b) { return list.ranks_above(int(a), int(b)); });
  }
  return order;
}

template <template <class> class Shape, class Real>
std::vector<int64_t> keep_as(const BoxList& list, const Simd& simd) {
  Scratch<Buffers> scratch;
  LocalMaximumNms<Shape, Real> nms(list, simd, scratch->search);
  std::vector<Key>& kept = scratch->kept.restart();
  if (list.groups) {
    sort_by_group(list, *scratch);
    int first = 0;
    for (const int end : scratch->ends) {
      if (end > first) nms.run(&scratch->members[first], end - first, kept);
      first = end;
    }
  } else {
    nms.run(nullptr, list.size, kept);
  }
  return best_first(list, scratch->kept);
}

}  // namespace

std::vector<int64_t> keep(const BoxList& list, const Simd& simd) {
  if (list.geometry == Geometry::kBox) {
    return (list.boxes.is_double ? keep_as<AxisAligned, double>
                                 : keep_as<AxisAligned, float>)(list, simd);
  }
  return (list.boxes.is_double ? keep_as<Rotated, double> : keep_as<Rotated, float>)(list, simd);
}

}  // namespace nmsfuse::cpu
