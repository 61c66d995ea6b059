#include "cpu/scan.h"

#include "core/gate.h"
#include "cpu/bits.h"

namespace nmsfuse::cpu {
namespace {

// Values at a time, so that what is copied stays in the first-level cache.
constexpr int kChunk = 2048;
constexpr int kStridedLookAhead = 48;

class LevelScan {
 public:
  LevelScan(const Image& image, const Gate& gate, const Level& level, const Simd& simd,
            std::vector<Key>& keys, ScanRoom& room)
      : image_(image),
        gate_(gate),
        level_(level),
        scores_(level.scores),
        simd_(simd),
        keys_(keys),
        room_(room),
        channels_(image.job.score_channels),
        every_class_(image.recipe.multi_label || channels_ == 1) {}

  void run() {
    const bool packed_rows = scores_.channel_stride == 1 && scores_.anchor_stride == channels_;
    if (image_.job.has_objectness) {
      each_above(level_.objectness, 0, level_.objectness.anchor_stride, level_.anchors,
                 gate_.floor(), [&](int anchor, float value) { scan_anchor(anchor, value); });
    } else if (scores_.anchor_stride == 1 || channels_ == 1) {
      every_class_ ? scan_columns() : scan_best_of_columns();
    } else if (packed_rows && (every_class_ || !scores_.is_half)) {
      every_class_ ? scan_packed_rows() : scan_best_of_packed_rows();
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
      for (int i = 0; i < count; ++i) {
        prefetch(first, (i + kStridedLookAhead) * stride * int64_t{sizeof(float)});
        spare[i] = first[i * stride];
      }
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
    each_above(scores_, 0, 1, level_.anchors * channels_, gate_.floor(),
               [&](int at, float value) { offer(at / channels_, at % channels_, value); });
  }

  // Reads straight across the rows that hold no candidate.
  void scan_best_of_packed_rows() {
    const float* values = scores_.address<float>(image_.index, 0);
    for (int anchor = 0; anchor < level_.anchors; ++anchor) {
      const int left = (level_.anchors - anchor) * channels_;
      const int clear = simd_.clear_run(values + anchor * channels_, left, gate_.floor());
      if (clear >= channels_) anchor += clear / channels_;
      if (anchor < level_.anchors) scan_anchor(anchor, 1);
    }
  }

  // Reads memory from end to end, which is faster than reading several classes side by side.
  void scan_best_of_columns() {
    const int anchors = level_.anchors;
    const float floor = gate_.floor();
    const int pages = (anchors - 1) / Maxima::kPage + 1;
    const size_t room = size_t(pages) * Maxima::kPage;
    if (room_.values.size() < 2 * room) room_.values.resize(2 * room);
    room_.is_open.assign(pages, false);
    const Maxima maxima{room_.values.data(), room_.values.data() + room, room_.is_open.data()};
    float spare[kChunk];
    const int step = scores_.is_half ? kChunk : anchors;
    const bool packed = !scores_.is_half && scores_.channel_stride == anchors;
    for (int channel = 0; channel < channels_; ++channel) {
      int done = 0;
      if (packed) {
        // Straight across the classes that have no candidate.
        const float* rest = scores_.address<float>(image_.index, 0, channel);
        const int clear = simd_.clear_run(rest, (channels_ - channel) * anchors, floor);
        channel += clear / anchors;
        done = clear % anchors / Maxima::kPage * Maxima::kPage;
      }
      for (int size = 0; channel < channels_ && done < anchors; done += size) {
        size = lesser(step, anchors - done);
        const float* row = floats(scores_, channel * scores_.channel_stride + done, 1, size, spare);
        simd_.raise_best(row, size, floor, static_cast<float>(channel), maxima.from(done));
      }
    }
    for (int page = 0; page < pages; ++page) {
      if (!maxima.is_open[page]) continue;
      const int first = page * Maxima::kPage;
      each_above(View{maxima.best}, first, 1, Maxima::kPage, floor, [&](int at, float value) {
        // An infinite score hides the anchor's best finite one.
        is_finite(value) ? offer(first + at, static_cast<int>(maxima.labels[first + at]), value)
                         : scan_anchor(first + at, 1);
      });
    }
  }

  const Image& image_;
  const Gate& gate_;
  const Level& level_;
  const View& scores_;
  const Simd& simd_;
  std::vector<Key>& keys_;
  ScanRoom& room_;
  const int channels_;
  const bool every_class_;
};

}  // namespace

void scan(const Image& image, const Simd& simd, std::vector<Key>& keys, ScanRoom& room) {
  const Gate gate(image);
  for (int i = 0; i < image.job.level_count; ++i) {
    const Level& level = image.job.levels[i];
    if (level.anchors > 0) LevelScan(image, gate, level, simd, keys, room).run();
  }
}

}  // namespace nmsfuse::cpu
