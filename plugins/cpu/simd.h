// The vector loops, as one table for each instruction set. They use the core's own formulas, so
// every table gives the same results.
#pragma once

#include <cstdint>

#include "core/shrunk_box.h"
#include "cpu/box_block.h"
#include "cpu/list/grid.h"

namespace nmsfuse::cpu {

// Each anchor's best score and its class. Few anchors have a candidate, so a page of them is
// initialised only when a score first needs it.
struct Maxima {
  static constexpr int kPage = 64;

  float *best, *labels;
  uint8_t* is_initialized;

  Maxima from(int anchor) const {
    return {best + anchor, labels + anchor, is_initialized + anchor / kPage};
  }
};

struct Simd {
  const char* name;

  // Writes the positions of the values above `threshold`, and returns how many there are.
  int (*above)(const float* values, int count, float threshold, int* positions);

  // Returns how many leading values can be skipped because none is above `threshold`. It may stop a
  // few vectors short of the first that is.
  int (*skip_below)(const float* values, int count, float threshold);

  // The first position of the largest finite value, or -1 if none is above `threshold`.
  int (*best_of_row)(const float* values, int count, float threshold);

  // Where a value is above `threshold` and its anchor's best, it and `label` are stored.
  // NaN never wins; infinity does.
  void (*update_maxima)(const float* values, int count, float threshold, float label,
                        const Maxima& maxima);

  void (*halves_to_floats)(const Half* halves, int count, float* values);

  // Returns a bit for each entry that touches `shrunk`.
  uint32_t (*touching)(const BoxBlock& block, const ShrunkBox& shrunk);

  // Returns which of the first `count` entries `shrunk` would enlarge least.
  int (*closest)(const BoxBlock& block, int count, const ShrunkBox& shrunk);

  // The remaining loops serve only plain lists. This one finds each box's cell of the grid.
  void (*locate)(const Box* boxes, int count, const Grid& grid, uint16_t* cells);

  // Transposes `count` consecutive boxes in place into a block with ordered corners. Returns a bit
  // for each finite box with a finite score, and sets the bounds of their shrunk boxes.
  uint32_t (*pack)(BoxBlock& block, const float* scores, int count, const BoxShrinker& shrinker,
                   ShrunkBox& bounds);

  // Returns a bit for each box whose IoU with `box` is above `limit`.
  uint32_t (*overlapping)(const BoxBlock& block, const Box& box, float limit);

  // These two read one block's scores.
  uint32_t (*at_least)(const float* scores, float least);
  int (*best_lane)(const float* scores, uint32_t lanes);
};

// Returns the tables that this processor can run, fastest first. The list ends in null.
const Simd* const* available_simd();

inline const Simd& best_simd() { return *available_simd()[0]; }

}  // namespace nmsfuse::cpu
