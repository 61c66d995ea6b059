// Compiled once for each instruction set, as the table named by NMSFUSE_SIMD. Call nothing here
// that is not inlined: the linker could hand this copy of it to a processor that cannot run it.
#include "cpu/box_loops.h"
#include "cpu/list/loops.h"
#include "cpu/score_loops.h"

namespace nmsfuse::cpu {

extern const Simd NMSFUSE_SIMD;
const Simd NMSFUSE_SIMD = {Floats::arch_type::name(),
                           above,
                           skip_below,
                           best_of_row,
                           update_maxima,
                           halves_to_floats,
                           touching,
                           closest,
                           locate,
                           pack,
                           overlapping,
                           at_least,
                           best_lane};

}  // namespace nmsfuse::cpu
