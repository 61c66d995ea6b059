// The methods whose ranking is fixed. Each thread holds one candidate of a slab; each warp in turn
// settles its own 32 by Cluster-NMS on bit masks, at the cost of one barrier.
#pragma once

#include "cuda/pairs.cuh"
#include "cuda/slabs.cuh"

namespace nmsfuse::cuda {

template <class Shape>
class InRankOrder {
 public:
  NMSFUSE_DEVICE InRankOrder(const Image& image, const Desk<Shape>& desk)
      : image_(image), recipe_(image.recipe), desk_(desk), pairs_(image) {}

  // Returns the number of detections written.
  NMSFUSE_DEVICE int run() {
    judge_all();
    if (!recipe_.keeps_order()) write_best();
    if constexpr (kIsUpright<Shape>) {
      if (recipe_.vote != Vote::kNone) count_votes();
    }
    return written_;
  }

 private:
  // Lanes of the own warp that rank above a candidate and overlap it, or suppress it.
  struct Rivals {
    unsigned near = 0, beating = 0;
  };

  NMSFUSE_DEVICE bool only_kept_act() const { return recipe_.suppressors == Suppressors::kKept; }

  NMSFUSE_DEVICE void judge_all() {
    __shared__ Candidate<Shape> slab[kThreads];
    Slabs slabs(desk_.keys, desk_.count);
    Key key;
    for (int number = 1, size; (size = slabs.next(key)) > 0; ++number) {
      Candidate<Shape> mine{};
      bool valid = key != kNoKey && image_.load(key, mine);
      slab[thread_id()] = mine;
      Verdict verdict;
      if (valid) verdict = pairs_.judge(desk_.shelf, shelved_, mine);
      valid = settle(slab, size, mine, valid, verdict);
      record(mine, valid, verdict);
      if (is_complete(slab[size - 1].score)) break;
      __syncthreads();

      // Many slabs with few keepers mean a few large clusters: clear those out in one pass.
      const bool is_due = number >= 4 && (number & (number - 1)) == 0;
      if (is_due && only_kept_act() && recipe_.only_removes()) {
        slabs.drop_if([&](Key later) {
          return !image_.load(later, mine) ||
                 pairs_.judge(desk_.shelf, shelved_, mine).suppressed();
        });
      }
    }
    __syncthreads();
  }

  // Completes the verdicts of a slab and shelves its suppressors. Returns whether this thread's
  // candidate was reached.
  NMSFUSE_DEVICE bool settle(Candidate<Shape>* slab, int size, Candidate<Shape>& mine, bool valid,
                             Verdict& verdict) {
    __shared__ unsigned acting_in[kThreads / kWarp];
    __syncwarp();
    const Candidate<Shape>* own_warp = slab + warp_id() * kWarp;
    const Rivals rivals = find_rivals(own_warp, mine, valid);
    for (int turn = 0; turn * kWarp < size; ++turn) {
      if (warp_id() == turn) {
        const unsigned acting = who_acts(valid, verdict, rivals);
        if (lane_id() == 0) acting_in[turn] = acting;
        if (acting >> lane_id() & 1) {
          if (recipe_.penalty == Penalty::kMatrix) {
            mine.worst = worst_overlap(own_warp, acting & rivals.near, mine, verdict.worst);
            slab[thread_id()].worst = mine.worst;
          }
          desk_.shelf[slot_of(acting, lane_id())] = mine;
        }
      }
      __syncthreads();
      const unsigned acting = acting_in[turn];
      if (valid && warp_id() >= turn) {
        unsigned lanes = warp_id() == turn ? acting & rivals.near : acting;
        for (; lanes; lanes &= lanes - 1) {
          const int lane = first_lane(lanes);
          pairs_.meet(verdict, slab[turn * kWarp + lane], slot_of(acting, lane), mine);
        }
      }
      shelved_ += __popc(acting);
      if (only_kept_act() && recipe_.keeps_order() && shelved_ >= recipe_.max_det) {
        shelved_ = recipe_.max_det;
        return valid && warp_id() <= turn;
      }
    }
    return valid;
  }

  NMSFUSE_DEVICE int slot_of(unsigned acting, int lane) const {
    return shelved_ + __popc(acting & lanes_before(lane));
  }

  NMSFUSE_DEVICE Rivals find_rivals(const Candidate<Shape>* own_warp, const Candidate<Shape>& mine,
                                    bool valid) const {
    Rivals rivals;
    const unsigned better = vote(valid) & lanes_before(lane_id());
    for (unsigned lanes = valid ? better : 0; lanes; lanes &= lanes - 1) {
      const int lane = first_lane(lanes);
      const float u = pairs_.overlap_of(own_warp[lane], mine);
      rivals.near |= unsigned{u > 0} << lane;
      rivals.beating |= unsigned{u > own_warp[lane].threshold} << lane;
    }
    return rivals;
  }

  NMSFUSE_DEVICE unsigned who_acts(bool valid, const Verdict& verdict, Rivals rivals) const {
    if (!only_kept_act()) return vote(valid);
    const bool standing = valid && !verdict.suppressed();
    for (unsigned kept = vote(standing), before;;) {
      before = kept;
      kept = vote(standing && !(rivals.beating & before));
      if (kept == before) return kept;
    }
  }

  NMSFUSE_DEVICE float worst_overlap(const Candidate<Shape>* own_warp, unsigned lanes,
                                     const Candidate<Shape>& mine, float worst) const {
    for (; lanes; lanes &= lanes - 1) {
      worst = greater(worst, pairs_.overlap_of(own_warp[first_lane(lanes)], mine));
    }
    return worst;
  }

  // Writes a slab's detections if their order is final, and else lists them in `desk_.spare`.
  NMSFUSE_DEVICE void record(const Candidate<Shape>& mine, bool valid, const Verdict& verdict) {
    const int id = id_of(mine.key);
    if (recipe_.rank == Rank::kQuality) {
      // Scores are positive, so their bits have their order.
      if (valid && verdict.suppressed()) {
        atomicMax(reinterpret_cast<int*>(&desk_.shelf[verdict.first].score),
                  bit_cast<int>(mine.score));
      }
      return;
    }
    const float score = mine.score * verdict.factor;
    const bool stays =
        valid && (recipe_.decays() ? score > image_.floor_of(id) : !verdict.suppressed());
    const Prefix place = block_prefix<kThreads>(stays);
    if (recipe_.decays()) {
      if (stays) desk_.spare[listed_ + place.before] = make_key(score, id);
      listed_ += place.total;
    } else {
      const int row = written_ + place.before;
      if (stays && row < recipe_.max_det) image_.write(row, id, score, mine.shape);
      written_ = lesser(written_ + place.total, recipe_.max_det);
    }
  }

  // Scores only fall, so the results are final once enough of them beat all that is to come.
  NMSFUSE_DEVICE bool is_complete(const float& last_score) const {
    if (recipe_.keeps_order()) return written_ == recipe_.max_det;
    if (listed_ < recipe_.max_det || recipe_.vote != Vote::kNone) return false;
    __syncthreads();
    int ahead = 0;
    for (int64_t i = thread_id(); i < listed_; i += kThreads) {
      ahead += value_of(desk_.spare[i]) > last_score;
    }
    return block_reduce<kThreads>(ahead, Sum{}) >= recipe_.max_det;
  }

  NMSFUSE_DEVICE void write_best() {
    if (recipe_.rank == Rank::kQuality) {
      listed_ = shelved_;
      for (int64_t slot = thread_id(); slot < shelved_; slot += kThreads) {
        desk_.spare[slot] = make_key(desk_.shelf[slot].score, id_of(desk_.shelf[slot].key));
      }
      __syncthreads();
    }
    Slabs slabs(desk_.spare, listed_);
    Key key;
    for (int size; written_ < recipe_.max_det && (size = slabs.next(key)) > 0;) {
      if (key != kNoKey && written_ + thread_id() < recipe_.max_det) {
        Shape shape;
        image_.decode(id_of(key), shape);
        image_.write(written_ + thread_id(), id_of(key), value_of(key), shape);
      }
      written_ = lesser(written_ + size, recipe_.max_det);
    }
    __syncthreads();
  }

  // One warp counts each detection's votes, in a fixed order and with no atomics.
  NMSFUSE_DEVICE void count_votes() const {
    register_voters();
    const Outputs& outputs = image_.job.outputs;
    for (int row = warp_id(); row < written_; row += kThreads / kWarp) {
      const int64_t at = image_.output_row(row);
      const int id = outputs.indices[at] * image_.job.codec.classes + outputs.classes[at];
      const int slot = recipe_.keeps_order() ? row : find_on_shelf(id);
      if (slot < 0) continue;
      const Candidate<Box> owner = desk_.shelf[slot];
      Ballot ballot;
      for (int64_t i = lane_id(); i < desk_.count; i += kWarp) {
        const Candidate<Box>& voter = desk_.pool[i];
        if (voter.key == kNoKey || voter.key >= owner.key) continue;
        const float u = pairs_.overlap_of(owner, voter);
        if (u > 0) ballot.add(image_, owner, voter, u, voter.score, desk_.spare[i] == Key(slot));
      }
      add_up(ballot, [](float value) { return warp_reduce(value, Sum{}); });
      if (lane_id() == 0) image_.write_box(row, ballot.result(image_, owner, outputs.scores[at]));
    }
  }

  // Fills the pool with every candidate at its final score, and `spare` with its first suppressor.
  NMSFUSE_DEVICE void register_voters() const {
    const bool needs_verdict = recipe_.decays() || recipe_.vote == Vote::kWeightedFirst;
    for (int64_t i = thread_id(); i < desk_.count; i += kThreads) {
      Candidate<Box> voter{};
      Verdict verdict;
      if (desk_.keys[i] == kNoKey || !image_.load(desk_.keys[i], voter)) {
        voter.key = kNoKey;
      } else if (needs_verdict) {
        verdict = pairs_.judge(desk_.shelf, shelved_, voter);
      }
      voter.score *= verdict.factor;
      desk_.pool[i] = voter;
      desk_.spare[i] = verdict.first;
    }
    __syncthreads();
  }

  NMSFUSE_DEVICE int find_on_shelf(int id) const {
    int found = -1;
    for (int slot = lane_id(); slot < shelved_; slot += kWarp) {
      if (id_of(desk_.shelf[slot].key) == id) found = slot;
    }
    return warp_reduce(found, Max{});
  }

  const Image& image_;
  const Recipe& recipe_;
  const Desk<Shape>& desk_;
  const Pairs pairs_;
  int shelved_ = 0, listed_ = 0, written_ = 0;
};

}  // namespace nmsfuse::cuda
