// The vector loops. Whatever decides a result is the core's own arithmetic.
#pragma once

#include <cstdint>

#include "core/reach.h"
#include "cpu/box_block.h"
#include "cpu/grid.h"

namespace nmsfuse::cpu {

// Each anchor's best score and its class. Few anchors have any, so they are set up by the page,
// when a score first needs one.
struct Maxima {
  static constexpr int kPage = 64;

  float *best, *labels;
  uint8_t* is_open;

  Maxima from(int anchor) const {
    return {best + anchor, labels + anchor, is_open + anchor / kPage};
  }
};

struct Simd {
  const char* name;

  // Writes the positions of the values above `floor`, and returns how many there are.
  int (*above)(const float* values, int count, float floor, int* positions);

  // A number of leading values that are not above `floor`: nearly all that there are.
  int (*clear_run)(const float* values, int count, float floor);

  // The first position of the largest finite value, or -1 if none is above `floor`.
  int (*best_of_row)(const float* values, int count, float floor);

  // Where a value is above `floor` and its anchor's best, it and `label` are stored.
  // NaN never wins; infinity does.
  void (*raise_best)(const float* values, int count, float floor, float label,
                     const Maxima& maxima);

  void (*widen)(const Half* halves, int count, float* values);

  // A bit for each entry that touches `reach`.
  uint32_t (*touching)(const BoxBlock& block, const Reach& reach);

  // The one of the first `count` entries that `reach` would enlarge least.
  int (*closest)(const BoxBlock& block, int count, const Reach& reach);

  void (*locate)(const Box* boxes, int count, const Grid& grid, uint16_t* cells);

  // Turns memory that holds `count` boxes, one after another, into a block with corners in order.
  // Returns a bit for each finite box with a finite score, and sets the bounds of their reaches.
  uint32_t (*pack)(BoxBlock& block, const float* scores, int count, const Reacher& reacher,
                   Reach& bounds);

  // A bit for each box whose IoU with `box` is above `limit`.
  uint32_t (*overlapping)(const BoxBlock& block, const Box& box, float limit);

  // These two read one block's scores.
  uint32_t (*at_least)(const float* scores, float least);
  int (*best_lane)(const float* scores, uint32_t lanes);
};

// What this processor can run, fastest first, ending in null.
const Simd* const* available_simd();

inline const Simd& best_simd() { return *available_simd()[0]; }

}  // namespace nmsfuse::cpu
