// Soft-NMS on a few upright boxes. Each selection decays all the rest of its group, a vector at a
// time, which costs less than finding its neighbours would. Groups do not interact, so each runs
// to its end, and their selections are merged.
#pragma once

#include <algorithm>
#include <utility>

#include "cpu/candidates.h"

namespace nmsfuse::cpu {

class DecayInVectors {
 public:
  // Calls `report(candidate)` for each selection, in order, up to max_det. Returns false, having
  // reported none, for a job that it cannot do or would do slowly.
  template <class Report>
  bool try_select(const Image& image, const Simd& simd, const CandidateStream& all, Report report) {
    const Recipe& recipe = image.recipe;
    if (!recipe.decays() || recipe.overlap == Overlap::kDiou) return false;
    if (!make_room(image, all.keys())) return false;
    load(image, all);
    selections_.clear();
    for (const Group& group : groups_) {
      if (group.count > 0 && !select(image, simd, group)) return false;
    }
    std::sort(selections_.begin(), selections_.end());
    selections_.resize(lesser<size_t>(selections_.size(), recipe.max_det));
    for (const Selection& selection : selections_) report(*selection.candidate);
    return true;
  }

 private:
  // Every candidate is decoded, however few are returned.
  static constexpr size_t kMostForADetection = 8;
  // A group is sparse if its first selections leave more than 15 in 16 scores as they were.
  static constexpr int kTrialSelections = 8, kMostForAChange = 16;

  struct Group {
    int first = 0, count = 0;
  };

  struct Selection {
    Key standing;
    const Candidate<Box>* candidate;

    bool operator<(const Selection& other) const { return standing > other.standing; }
  };

  // Gives each group an empty stretch of the pool.
  bool make_room(const Image& image, const RankedKeys& keys) {
    if (keys.size() > kMostForADetection * image.recipe.max_det) return false;
    groups_.assign(image.groups(), {});
    for (size_t i = 0; i < keys.size(); ++i) {
      Group& group = groups_[image.group_of(image.class_of(id_of(keys.unranked(i))))];
      if (++group.count > LiveBoxes::kMost) return false;
    }
    int used = 0;
    for (Group& group : groups_) group.first = used, used += std::exchange(group.count, 0);
    if (pool_.size() < keys.size()) pool_.resize(keys.size());
    return true;
  }

  void load(const Image& image, CandidateStream stream) {
    stream.allow_any_order();
    for (Candidate<Box> candidate; stream.next(candidate);) {
      if (standing(image, candidate) == kNoKey) continue;
      Group& group = groups_[candidate.group];
      pool_[group.first + group.count++] = candidate;
    }
  }

  // Gives up on a sparse group, whose few neighbours are found faster by a search.
  bool select(const Image& image, const Simd& simd, const Group& group) {
    Candidate<Box>*const members = &pool_[group.first], *const end = members + group.count;
    // The first of equal scores is selected. Most scans leave them in this order already.
    const auto by_id = [](const auto& a, const auto& b) { return id_of(a.key) < id_of(b.key); };
    if (!std::is_sorted(members, end, by_id)) std::sort(members, end, by_id);

    LiveBoxes live(group.count);
    for (int i = 0; i < group.count; ++i) {
      live.set(i, members[i].shape, members[i].score, image.floor_of(id_of(members[i].key)));
    }
    int best = simd.best_of_row(live.scores, blocks_for(group.count) * kFanOut, 0);
    for (int taken = 0; taken < image.recipe.max_det && best >= 0; ++taken) {
      if (taken == kTrialSelections && is_sparse(members, live)) return false;
      Candidate<Box>& selected = members[best];
      selected.score = std::exchange(live.scores[best], 0.0f);
      selections_.push_back({standing(image, selected), &selected});
      best = simd.decay(image.recipe, selected.shape, selected.threshold, live);
    }
    return true;
  }

  static bool is_sparse(const Candidate<Box>* members, const LiveBoxes& live) {
    int changed = 0;
    for (int i = 0; i < live.count; ++i) changed += live.scores[i] != members[i].score;
    return changed * kMostForAChange < live.count;
  }

  std::vector<Group> groups_;
  std::vector<Candidate<Box>> pool_;
  std::vector<Selection> selections_;
};

}  // namespace nmsfuse::cpu
