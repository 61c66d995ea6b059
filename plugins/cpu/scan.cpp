#include "cpu/scan.h"

#include <algorithm>

#include "core/gate.h"

namespace nmsfuse::cpu {
namespace {

// Values at a time: their running maxima stay in the first-level cache.
constexpr int kChunk = 2048;
// Rows shorter than this are better read as one run than one by one.
constexpr int kShortRow = 16;

class LevelScan {
 public:
  LevelScan(const Image& image, const Gate& gate, const Level& level, const Simd& simd,
            std::vector<Key>& keys)
      : image_(image),
        gate_(gate),
        level_(level),
        scores_(level.scores),
        simd_(simd),
        keys_(keys),
        channels_(image.job.score_channels),
        every_class_(image.recipe.multi_label || channels_ == 1) {}

  void run() {
    const bool packed_rows = scores_.channel_stride == 1 && scores_.anchor_stride == channels_;
    if (image_.job.has_objectness) {
      each_above(level_.objectness, 0, level_.objectness.anchor_stride, level_.anchors,
                 gate_.floor(), [&](int anchor, float value) { scan_anchor(anchor, value); });
    } else if (scores_.anchor_stride == 1 || channels_ == 1) {
      every_class_ ? scan_columns() : scan_best_of_columns();
    } else if (packed_rows && (every_class_ || channels_ < kShortRow)) {
      scan_packed_rows();
    } else {
      for (int anchor = 0; anchor < level_.anchors; ++anchor) scan_anchor(anchor, 1);
    }
  }

 private:
  void offer(int anchor, int channel, float value, float objectness = 1) {
    const Key key = gate_.admit(level_.first_anchor + anchor, channel, value, objectness);
    if (key != kNoKey) keys_.push_back(key);
  }

  // `count` values as consecutive floats: in place if they are that already, else in `spare`.
  const float* floats(const View& view, int64_t offset, int64_t stride, int count,
                      float* spare) const {
    if (view.is_half) {
      const Half* first = view.address<Half>(image_.index, 0) + offset;
      if (stride == 1) return simd_.widen(first, count, spare), spare;
      for (int i = 0; i < count; ++i) spare[i] = widen(first[i * stride]);
    } else {
      const float* first = view.address<float>(image_.index, 0) + offset;
      if (stride == 1) return first;
      for (int i = 0; i < count; ++i) spare[i] = first[i * stride];
    }
    return spare;
  }

  template <class Visit>
  void each_above(const View& view, int64_t offset, int64_t stride, int count, float floor,
                  Visit visit) const {
    float spare[kChunk];
    int positions[kChunk];
    for (int done = 0, size = 0; done < count; done += size) {
      size = lesser(kChunk, count - done);
      const float* values = floats(view, offset + done * stride, stride, size, spare);
      const int found = simd_.above(values, size, floor, positions);
      for (int i = 0; i < found; ++i) visit(done + positions[i], values[positions[i]]);
    }
  }

  void scan_anchor(int anchor, float objectness) {
    const int64_t offset = anchor * scores_.anchor_stride, stride = scores_.channel_stride;
    float floor = gate_.floor_given(objectness);
    if (every_class_) {
      return each_above(scores_, offset, stride, channels_, floor, [&](int channel, float value) {
        offer(anchor, channel, value, objectness);
      });
    }
    float spare[kChunk];
    int best = -1;
    for (int done = 0; done < channels_; done += kChunk) {
      const int size = lesser(kChunk, channels_ - done);
      const float* values = floats(scores_, offset + done * stride, stride, size, spare);
      const int position = simd_.best_of_row(values, size, floor);
      if (position >= 0) best = done + position, floor = values[position];
    }
    if (best >= 0) offer(anchor, best, floor, objectness);
  }

  void scan_columns() {
    for (int channel = 0; channel < channels_; ++channel) {
      each_above(scores_, channel * scores_.channel_stride, scores_.anchor_stride, level_.anchors,
                 gate_.floor(), [&](int anchor, float value) { offer(anchor, channel, value); });
    }
  }

  void scan_packed_rows() {
    int last = -1;
    each_above(scores_, 0, 1, level_.anchors * channels_, gate_.floor(), [&](int at, float value) {
      const int anchor = at / channels_;
      if (every_class_) return offer(anchor, at % channels_, value);
      if (anchor != last) scan_anchor(last = anchor, 1);
    });
  }

  void scan_best_of_columns() {
    alignas(64) float best[kChunk], best_row[kChunk];
    int positions[kChunk];
    for (int done = 0, size = 0; done < level_.anchors; done += size) {
      size = lesser(kChunk, level_.anchors - done);
      std::fill_n(best, size, gate_.floor());
      std::fill_n(best_row, size, 0.0f);
      for (int row = 0; row < channels_; row += kRowsAtOnce) {
        raise_best(done, row, lesser(kRowsAtOnce, channels_ - row), size, best, best_row);
      }
      const int found = simd_.above(best, size, gate_.floor(), positions);
      for (int i = 0; i < found; ++i) {
        const int at = positions[i];
        // An infinite score hides the anchor's best finite one.
        if (!is_finite(best[at])) {
          scan_anchor(done + at, 1);
        } else {
          offer(done + at, static_cast<int>(best_row[at]), best[at]);
        }
      }
    }
  }

  void raise_best(int anchor, int row, int rows, int size, float* best, float* best_row) const {
    if (!scores_.is_half) {
      return simd_.raise_best(scores_.address<float>(image_.index, anchor, row),
                              scores_.channel_stride, rows, row, size, best, best_row);
    }
    constexpr int kPiece = 512;
    alignas(64) float wide[kRowsAtOnce][kPiece];
    for (int done = 0; done < size; done += kPiece) {
      const int count = lesser(kPiece, size - done);
      for (int r = 0; r < rows; ++r) {
        simd_.widen(scores_.address<Half>(image_.index, anchor + done, row + r), count, wide[r]);
      }
      simd_.raise_best(wide[0], kPiece, rows, row, count, best + done, best_row + done);
    }
  }

  const Image& image_;
  const Gate& gate_;
  const Level& level_;
  const View& scores_;
  const Simd& simd_;
  std::vector<Key>& keys_;
  const int channels_;
  const bool every_class_;
};

}  // namespace

void scan(const Image& image, const Simd& simd, std::vector<Key>& keys) {
  const Gate gate(image);
  for (int i = 0; i < image.job.level_count; ++i) {
    const Level& level = image.job.levels[i];
    if (level.anchors > 0) LevelScan(image, gate, level, simd, keys).run();
  }
}

}  // namespace nmsfuse::cpu
