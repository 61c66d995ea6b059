#include <algorithm>
#include <unordered_map>

#include "core/overlap.h"
#include "cpu/forest.h"
#include "cpu/hints.h"
#include "cpu/nms.h"
#include "cpu/ranked_keys.h"
#include "cpu/scratch.h"

namespace nmsfuse::cpu {
namespace {

// Boxes are visited in a random order, so fetching ahead hides the cache misses of long lists.
constexpr size_t kLookAhead = 8;

template <class Shape>
struct Buffers {
  RankedKeys keys;
  std::vector<int> order, groups;
  Forest forest;
  Hints hints;
  std::vector<Shape> kept;
};

// The positions of the finite scores, best first.
template <class Real>
void rank(const BoxList& list, RankedKeys& keys, std::vector<int>& order) {
  const auto score = [&](int i) { return *list.scores.row<Real>(i); };
  std::vector<Key>& unsorted = keys.restart();
  unsorted.reserve(list.size);
  for (int i = 0; i < list.size; ++i) {
    if (is_finite(score(i))) unsorted.push_back(make_key(static_cast<float>(score(i)), i));
  }
  order.resize(keys.size());
  for (size_t i = 0; i < order.size(); ++i) order[i] = id_of(keys.ranked(i));
  if constexpr (sizeof(Real) > sizeof(float)) {
    // Doubles that round to one float still have an order.
    for (size_t first = 0, end = 0; first < order.size(); first = end) {
      while (end < order.size() && keys.ranked(end) >> 32 == keys.ranked(first) >> 32) ++end;
      if (end - first == 1) continue;
      std::stable_sort(order.begin() + first, order.begin() + end,
                       [&](int a, int b) { return score(a) > score(b); });
    }
  }
}

// Numbers the groups from 0, and returns how many numbers are in use.
size_t number_groups(const BoxList& list, std::vector<int>& groups) {
  if (!list.groups) return 1;
  constexpr int kSmallIds = 1024;
  std::unordered_map<int64_t, int> large;
  groups.resize(list.size);
  int highest = 0;
  for (int i = 0; i < list.size; ++i) {
    const int64_t id = list.group(i);
    const int unused = kSmallIds + static_cast<int>(large.size());
    groups[i] = id >= 0 && id < kSmallIds ? int(id) : large.try_emplace(id, unused).first->second;
    highest = greater(highest, groups[i]);
  }
  return size_t(highest) + 1;
}

template <template <class> class Shape, class Real>
std::vector<int64_t> keep_as(const BoxList& list, const Simd& simd) {
  Scratch<Buffers<Shape<Real>>> scratch;
  auto& [keys, order, groups, forest, hints, kept] = *scratch;
  list.scores.is_double ? rank<double>(list, keys, order) : rank<float>(list, keys, order);
  forest.restart(simd, number_groups(list, groups));
  hints.restart(order.size());
  kept.clear();

  const auto limit = static_cast<Real>(list.iou);
  const Reacher reacher(Recipe{}, static_cast<float>(list.iou));
  size_t count = 0;
  for (size_t i = 0; i < order.size(); ++i) {
    prefetch(list.boxes.row<Real>(order[lesser(i + kLookAhead, order.size() - 1)]));
    Shape<Real> shape;
    if (!list.read(order[i], shape)) continue;
    const int group = list.groups ? groups[order[i]] : 0;
    Hints::Hint& hint = hints.at(group, shape);
    const auto suppresses = [&, others = kept.data()](int slot) {
      if (!(overlap(Recipe{}, others[slot], shape) > limit)) return false;
      return hint = {group, slot}, true;
    };
    if (hint.group == group && suppresses(hint.slot)) continue;
    const Reach reach = reacher(shape);
    if (forest.any_touching(group, reach, suppresses)) continue;
    forest.insert(group, reach, static_cast<int>(count));
    hint = {group, static_cast<int>(count)};
    kept.push_back(shape);
    order[count++] = order[i];
  }
  return {order.begin(), order.begin() + count};
}

}  // namespace

std::vector<int64_t> keep(const BoxList& list, const Simd& simd) {
  if (list.geometry == Geometry::kBox) {
    return (list.boxes.is_double ? keep_as<Upright, double> : keep_as<Upright, float>)(list, simd);
  }
  return (list.boxes.is_double ? keep_as<Rotated, double> : keep_as<Rotated, float>)(list, simd);
}

}  // namespace nmsfuse::cpu
