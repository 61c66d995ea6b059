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
  RankedKeys keys;
  ScanRoom scan_room;
  Shelf<Shape> shelf;
  InRankOrder<Shape> in_rank_order;
  BySelection<Shape> by_selection;
  Relocation relocation;

  size_t size() const { return keys.size(); }
};

template <class Shape>
int suppress(const Image& image, const Simd& simd) {
  const Recipe& recipe = image.recipe;
  Scratch<Buffers<Shape>> scratch;
  scan(image, simd, scratch->keys.restart(), scratch->scan_room);
  const CandidateStream stream(image, scratch->keys);
  Shelf<Shape>& shelf = scratch->shelf;
  shelf.restart(image, simd, Reacher(recipe, harmless_overlap(recipe, image.iou)));
  if constexpr (kIsUpright<Shape>) {
    if (recipe.vote == Vote::kRelocation)
      return scratch->relocation.run(image, simd, stream, shelf);
  }
  if (recipe.suppressors == Suppressors::kSelected) {
    return scratch->by_selection.run(image, stream, shelf);
  }
  return scratch->in_rank_order.run(image, stream, shelf);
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
  const Image image(job, index);
  const bool upright = job.recipe.geometry == Geometry::kBox;
  image.finish(upright ? suppress<Box>(image, simd) : suppress<RotatedBox>(image, simd));
}

}  // namespace nmsfuse::cpu
