// The CPU kernel behind nmsfuse.nms. Any number of threads may call it at once.
#pragma once

#include <vector>

#include "core/list.h"
#include "cpu/simd.h"

namespace nmsfuse::cpu {

// Greedy NMS with no score threshold and no limit. Returns positions in the list, best first.
std::vector<int64_t> keep(const BoxList& list, const Simd& simd = best_simd());

}  // namespace nmsfuse::cpu
