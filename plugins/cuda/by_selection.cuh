// Soft-NMS, Softer-NMS and R-NMS: one block-wide selection for each detection. A thread keeps the
// same share of the pool throughout, and `desk.keys` holds where each live candidate stands.
#pragma once

#include "cuda/pairs.cuh"
#include "cuda/workspace.cuh"

namespace nmsfuse::cuda {

template <class Shape>
class BySelection {
 public:
  NMSFUSE_DEVICE BySelection(const Image& image, const Desk<Shape>& desk)
      : image_(image), recipe_(image.recipe), desk_(desk), pairs_(image) {}

  // Returns the number of detections written.
  NMSFUSE_DEVICE int run() {
    each_live([&](Candidate<Shape>& candidate, Key key) {
      return image_.load(key, candidate) ? standing(image_, candidate) : kNoKey;
    });
    int written = 0;
    for (Candidate<Shape> selected; written < recipe_.max_det && select(selected); ++written) {
      if constexpr (kIsUpright<Shape>) {
        if (recipe_.vote == Vote::kRelocation) selected.shape = relocated(selected);
      }
      const Shape shape = apply(selected);
      if (thread_id() == 0) image_.write(written, id_of(selected.key), selected.score, shape);
    }
    return written;
  }

 private:
  // `update` returns the candidate's new standing. Notes this thread's best one.
  template <class Update>
  NMSFUSE_DEVICE void each_live(Update update) {
    best_ = kNoKey;
    for (int64_t i = thread_id(); i < desk_.count; i += kThreads) {
      const Key before = desk_.keys[i];
      if (before == kNoKey) continue;
      const Key after = update(desk_.pool[i], before);
      if (after != before) desk_.keys[i] = after;
      if (after > best_) best_ = after, best_position_ = static_cast<int>(i);
    }
  }

  NMSFUSE_DEVICE bool select(Candidate<Shape>& selected) const {
    __shared__ Candidate<Shape> winner;
    const Key top = block_reduce<kThreads>(best_, Max{});
    if (top == kNoKey) return false;
    if (best_ == top) winner = desk_.pool[best_position_], desk_.keys[best_position_] = kNoKey;
    __syncthreads();
    selected = winner;
    return true;
  }

  NMSFUSE_DEVICE Box relocated(const Candidate<Box>& selected) {
    Ballot ballot;
    each_live([&](const Candidate<Box>& other, Key key) {
      if (other.group == selected.group &&
          proximity(selected.shape, other.shape) < recipe_.proximity) {
        ballot.add_neighbour(selected.shape, other.shape);
      }
      return key;
    });
    return outcome(ballot, selected);
  }

  // Lets the selected box act on the live ones. Returns the box to report for it.
  NMSFUSE_DEVICE Shape apply(const Candidate<Shape>& selected) {
    [[maybe_unused]] Ballot ballot;
    each_live([&](Candidate<Shape>& other, Key key) {
      const float u = pairs_.overlap_of(selected, other);
      if (u == 0) return key;
      if constexpr (kIsUpright<Shape>) {
        if (recipe_.vote == Vote::kVariance) ballot.add(image_, selected, other, u, 0, true);
      }
      return outlives(image_, selected, other, u) ? standing(image_, other) : kNoKey;
    });
    if constexpr (kIsUpright<Shape>) {
      if (recipe_.vote == Vote::kVariance) return outcome(ballot, selected);
    }
    return selected.shape;
  }

  NMSFUSE_DEVICE Box outcome(Ballot& ballot, const Candidate<Box>& owner) const {
    add_up(ballot, [](float value) { return block_reduce<kThreads>(value, Sum{}); });
    return ballot.result(image_, owner, owner.score);
  }

  const Image& image_;
  const Recipe& recipe_;
  const Desk<Shape>& desk_;
  const Pairs pairs_;
  Key best_ = kNoKey;
  int best_position_ = 0;
};

}  // namespace nmsfuse::cuda
