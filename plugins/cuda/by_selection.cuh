// Soft-NMS, Softer-NMS and R-NMS, with one block-wide selection for each detection. Each thread
// owns the same candidates throughout, and `workspace.keys` holds their current sort keys.
#pragma once

#include "cuda/pairs.cuh"
#include "cuda/workspace.cuh"

namespace nmsfuse::cuda {

template <class Shape>
class BySelection {
 public:
  NMSFUSE_DEVICE BySelection(const Image<float>& image, const ImageWorkspace<Shape>& workspace)
      : image_(image), recipe_(image.recipe), workspace_(workspace), pairs_(image) {}

  // Returns the number of detections written.
  NMSFUSE_DEVICE int run() {
    each_live([&](Candidate<Shape>& candidate, Key key) {
      return image_.load(key, candidate) ? sort_key(image_, candidate) : kNoKey;
    });
    int written = 0;
    for (Candidate<Shape> selected; written < recipe_.max_det && select(selected); ++written) {
      if constexpr (kIsAxisAligned<Shape>) {
        if (recipe_.vote == Vote::kRelocation) selected.shape = relocated(selected);
      }
      const Shape shape = apply(selected);
      if (thread_id() == 0) image_.write(written, id_of(selected.key), selected.score, shape);
    }
    return written;
  }

 private:
  // `update` returns the candidate's new sort key. This thread's best key is kept in `best_`.
  template <class Update>
  NMSFUSE_DEVICE void each_live(Update update) {
    best_ = kNoKey;
    for (int64_t i = thread_id(); i < workspace_.count; i += kThreads) {
      const Key before = workspace_.keys[i];
      if (before == kNoKey) continue;
      const Key after = update(workspace_.pool[i], before);
      if (after != before) workspace_.keys[i] = after;
      if (after > best_) best_ = after, best_position_ = static_cast<int>(i);
    }
  }

  NMSFUSE_DEVICE bool select(Candidate<Shape>& selected) const {
    __shared__ Candidate<Shape> winner;
    const Key top = block_reduce<kThreads>(best_, Max{});
    if (top == kNoKey) return false;
    if (best_ == top)
      winner = workspace_.pool[best_position_], workspace_.keys[best_position_] = kNoKey;
    __syncthreads();
    selected = winner;
    return true;
  }

  NMSFUSE_DEVICE Box relocated(const Candidate<Box>& selected) {
    VoteSum<float> vote_sum;
    each_live([&](const Candidate<Box>& other, Key key) {
      if (other.group == selected.group &&
          proximity(selected.shape, other.shape) < as<float>(recipe_.proximity)) {
        vote_sum.add_neighbour(selected.shape, other.shape);
      }
      return key;
    });
    return voted_box(vote_sum, selected);
  }

  // Decays or suppresses the remaining boxes by the selected one. Returns its box after any voting.
  NMSFUSE_DEVICE Shape apply(const Candidate<Shape>& selected) {
    [[maybe_unused]] VoteSum<float> vote_sum;
    each_live([&](Candidate<Shape>& other, Key key) {
      const float u = pairs_.overlap_of(selected, other);
      if (u == 0) return key;
      if constexpr (kIsAxisAligned<Shape>) {
        if (recipe_.vote == Vote::kVariance) vote_sum.add(image_, selected, other, u, 0.0f, true);
      }
      return survives(image_, selected, other, u) ? sort_key(image_, other) : kNoKey;
    });
    if constexpr (kIsAxisAligned<Shape>) {
      if (recipe_.vote == Vote::kVariance) return voted_box(vote_sum, selected);
    }
    return selected.shape;
  }

  NMSFUSE_DEVICE Box voted_box(VoteSum<float>& vote_sum, const Candidate<Box>& owner) const {
    add_up(vote_sum, [](float value) { return block_reduce<kThreads>(value, Sum{}); });
    return vote_sum.result(image_, owner, owner.score);
  }

  const Image<float>& image_;
  const Recipe& recipe_;
  const ImageWorkspace<Shape>& workspace_;
  const Pairs pairs_;
  Key best_ = kNoKey;
  int best_position_ = 0;
};

}  // namespace nmsfuse::cuda
