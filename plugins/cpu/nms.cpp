#include "cpu/nms.h"

#include "core/attributes.h"
#include "cpu/by_selection.h"
#include "cpu/in_rank_order.h"
#include "cpu/relocation.h"
#include "cpu/scan.h"
#include "cpu/scratch.h"

namespace nmsfuse::cpu {
namespace {

template <class Shape>
struct Buffers {
  using Real = RealOf<Shape>;

  RankedKeysFor<Real> keys;
  ScanBuffers scan_buffers;
  IndexedBoxes<Shape> suppressors;
  InRankOrder<Shape> in_rank_order;
  BySelection<Shape> by_selection;
  Relocation<Real> relocation;

  size_t size() const { return keys.size(); }
};

template <class Shape, class Real>
int run_image(const Image<Real>& image, const Simd& simd) {
  const Recipe& recipe = image.recipe;
  Scratch<Buffers<Shape>> scratch;
  scan(image, simd, scratch->keys.restart(), scratch->scan_buffers);
  const CandidateStream<Real> stream(image, scratch->keys);
  IndexedBoxes<Shape>& suppressors = scratch->suppressors;
  suppressors.restart(image.groups(), simd,
                      BoxShrinker(recipe, no_effect_overlap(recipe, float(image.iou))));
  if constexpr (kIsAxisAligned<Shape>) {
    if (recipe.vote == Vote::kRelocation)
      return scratch->relocation.run(image, simd, stream, suppressors);
  }
  if (recipe.suppressors == Suppressors::kSelected) {
    return scratch->by_selection.run(image, stream, suppressors);
  }
  return scratch->in_rank_order.run(image, stream, suppressors);
}

template <class Real>
void run_as(const Job& job, int index, const Simd& simd) {
  const Image<Real> image(job, index);
  image.finish(job.recipe.geometry == Geometry::kBox ? run_image<AxisAligned<Real>>(image, simd)
                                                     : run_image<Rotated<Real>>(image, simd));
}

}  // namespace

void check(const Job& job) {
  for (int c = 0; job.class_groups && c < job.codec.classes; ++c) {
    if (job.class_groups[c] < 0 || job.class_groups[c] >= job.codec.classes) {
      refuse("the group of class ", c, " must be a class id, not ", job.class_groups[c]);
    }
  }
}

void run(const Job& job, int index, const Simd& simd) {
  job.is_double ? run_as<double>(job, index, simd) : run_as<float>(job, index, simd);
}

}  // namespace nmsfuse::cpu
