#include "cpu/scan.h"

#include "core/score_filter.h"
#include "cpu/bits.h"

namespace nmsfuse::cpu {
namespace {

// Values are converted this many at a time, so that the copy stays in the L1 cache.
constexpr int kChunk = 2048;
constexpr int kStridedLookAhead = 48;

class LevelScan {
 public:
  LevelScan(const Image<float>& image, const ScoreFilter<float>& filter, const Level& level,
            const Simd& simd, std::vector<Key>& keys, ScanBuffers& buffers)
      : image_(image),
        filter_(filter),
        level_(level),
        scores_(level.scores),
        simd_(simd),
        keys_(keys),
        buffers_(buffers),
        channels_(image.job.score_channels),
        every_class_(image.recipe.multi_label || channels_ == 1) {}

  void run() {
    const bool packed_rows = scores_.channel_stride == 1 && scores_.anchor_stride == channels_;
    if (image_.job.has_objectness) {
      each_above(level_.objectness, 0, level_.objectness.anchor_stride, level_.anchors,
                 filter_.threshold(), [&](int anchor, float value) { scan_anchor(anchor, value); });
    } else if (scores_.anchor_stride == 1 || channels_ == 1) {
      every_class_ ? scan_columns() : scan_best_of_columns();
    } else if (packed_rows && (every_class_ || !scores_.is_half)) {
      every_class_ ? scan_packed_rows() : scan_best_of_packed_rows();
    } else {
      for (int anchor = 0; anchor < level_.anchors; ++anchor) scan_anchor(anchor, 1);
    }
  }

 private:
  void add_candidate(int anchor, int channel, float value, float objectness = 1) {
    const Key key = filter_.candidate_key(level_.first_anchor + anchor, channel, value, objectness);
    if (key != kNoKey) keys_.push_back(key);
  }

  // Returns `count` values as contiguous floats. They are copied to `scratch` only if necessary.
  const float* floats(const View& view, int64_t offset, int64_t stride, int count,
                      float* scratch) const {
    if (view.is_half) {
      const Half* first = view.address<Half>(image_.index, 0) + offset;
      if (stride == 1) return simd_.halves_to_floats(first, count, scratch), scratch;
      for (int i = 0; i < count; ++i) scratch[i] = half_to_float(first[i * stride]);
    } else {
      const float* first = view.address<float>(image_.index, 0) + offset;
      if (stride == 1) return first;
      for (int i = 0; i < count; ++i) {
        prefetch(first, (i + kStridedLookAhead) * stride * int64_t{sizeof(float)});
        scratch[i] = first[i * stride];
      }
    }
    return scratch;
  }

  template <class Visit>
  void each_above(const View& view, int64_t offset, int64_t stride, int count, float threshold,
                  Visit visit) const {
    float scratch[kChunk];
    int positions[kChunk];
    for (int done = 0, size = 0; done < count; done += size) {
      size = min(kChunk, count - done);
      const float* values = floats(view, offset + done * stride, stride, size, scratch);
      const int found = simd_.above(values, size, threshold, positions);
      for (int i = 0; i < found; ++i) visit(done + positions[i], values[positions[i]]);
    }
  }

  void scan_anchor(int anchor, float objectness) {
    const int64_t offset = anchor * scores_.anchor_stride, stride = scores_.channel_stride;
    float threshold = filter_.threshold_given(objectness);
    if (every_class_) {
      return each_above(
          scores_, offset, stride, channels_, threshold,
          [&](int channel, float value) { add_candidate(anchor, channel, value, objectness); });
    }
    float scratch[kChunk];
    int best = -1;
    for (int done = 0; done < channels_; done += kChunk) {
      const int size = min(kChunk, channels_ - done);
      const float* values = floats(scores_, offset + done * stride, stride, size, scratch);
      const int position = simd_.best_of_row(values, size, threshold);
      if (position >= 0) best = done + position, threshold = values[position];
    }
    if (best >= 0) add_candidate(anchor, best, threshold, objectness);
  }

  void scan_columns() {
    for (int channel = 0; channel < channels_; ++channel) {
      each_above(scores_, channel * scores_.channel_stride, scores_.anchor_stride, level_.anchors,
                 filter_.threshold(),
                 [&](int anchor, float value) { add_candidate(anchor, channel, value); });
    }
  }

  void scan_packed_rows() {
    each_above(scores_, 0, 1, level_.anchors * channels_, filter_.threshold(),
               [&](int at, float value) { add_candidate(at / channels_, at % channels_, value); });
  }

  // Skips rows with no candidate in one contiguous pass.
  void scan_best_of_packed_rows() {
    const float* values = scores_.address<float>(image_.index, 0);
    for (int anchor = 0; anchor < level_.anchors; ++anchor) {
      const int left = (level_.anchors - anchor) * channels_;
      const int skipped = simd_.skip_below(values + anchor * channels_, left, filter_.threshold());
      if (skipped >= channels_) anchor += skipped / channels_;
      if (anchor < level_.anchors) scan_anchor(anchor, 1);
    }
  }

  // Reads memory from end to end, which is faster than reading several classes side by side.
  void scan_best_of_columns() {
    const int anchors = level_.anchors;
    const float threshold = filter_.threshold();
    const int pages = (anchors - 1) / Maxima::kPage + 1;
    const size_t padded = size_t(pages) * Maxima::kPage;
    if (buffers_.values.size() < 2 * padded) buffers_.values.resize(2 * padded);
    buffers_.is_initialized.assign(pages, false);
    const Maxima maxima{buffers_.values.data(), buffers_.values.data() + padded,
                        buffers_.is_initialized.data()};
    float scratch[kChunk];
    const int step = scores_.is_half ? kChunk : anchors;
    const bool packed = !scores_.is_half && scores_.channel_stride == anchors;
    for (int channel = 0; channel < channels_; ++channel) {
      int done = 0;
      if (packed) {
        // Skips classes with no candidate in one contiguous pass.
        const float* rest = scores_.address<float>(image_.index, 0, channel);
        const int skipped = simd_.skip_below(rest, (channels_ - channel) * anchors, threshold);
        channel += skipped / anchors;
        done = skipped % anchors / Maxima::kPage * Maxima::kPage;
      }
      for (int size = 0; channel < channels_ && done < anchors; done += size) {
        size = min(step, anchors - done);
        const float* row =
            floats(scores_, channel * scores_.channel_stride + done, 1, size, scratch);
        simd_.update_maxima(row, size, threshold, static_cast<float>(channel), maxima.from(done));
      }
    }
    for (int page = 0; page < pages; ++page) {
      if (!maxima.is_initialized[page]) continue;
      const int first = page * Maxima::kPage;
      each_above(View{maxima.best}, first, 1, Maxima::kPage, threshold, [&](int at, float value) {
        // An infinite score hides the anchor's best finite one.
        is_finite(value)
            ? add_candidate(first + at, static_cast<int>(maxima.labels[first + at]), value)
            : scan_anchor(first + at, 1);
      });
    }
  }

  const Image<float>& image_;
  const ScoreFilter<float>& filter_;
  const Level& level_;
  const View& scores_;
  const Simd& simd_;
  std::vector<Key>& keys_;
  ScanBuffers& buffers_;
  const int channels_;
  const bool every_class_;
};

}  // namespace

void scan(const Image<float>& image, const Simd& simd, std::vector<Key>& keys,
          ScanBuffers& buffers) {
  const ScoreFilter<float> filter(image);
  for (int i = 0; i < image.job.level_count; ++i) {
    const Level& level = image.job.levels[i];
    if (level.anchors > 0) LevelScan(image, filter, level, simd, keys, buffers).run();
  }
}

void scan(const Image<double>& image, const Simd&, std::vector<WideKey>& keys, ScanBuffers&) {
  const ScoreFilter<double> filter(image);
  const Job& job = image.job;
  for (int anchor = 0; anchor < job.anchors; ++anchor) {
    const auto add_candidate = [&](int channel, double value) {
      const WideKey key = filter.candidate_key(anchor, channel, value, 1);
      if (key != WideKey{}) keys.push_back(key);
    };
    int best = -1;
    double threshold = filter.threshold();
    for (int channel = 0; channel < job.score_channels; ++channel) {
      const double value = job.levels[0].scores.at<double>(image.index, anchor, channel);
      if (!(value > threshold && is_finite(value))) continue;
      if (job.recipe.multi_label) {
        add_candidate(channel, value);
      } else {
        best = channel, threshold = value;
      }
    }
    if (best >= 0) add_candidate(best, threshold);
  }
}

}  // namespace nmsfuse::cpu
