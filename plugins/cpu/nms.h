// The CPU kernels. Any number of threads may call them at once.
#pragma once

#include "core/job.h"
#include "cpu/simd.h"

namespace nmsfuse::cpu {

// Throws std::invalid_argument if the job's class groups are out of range.
void check(const Job& job);

// Writes every output row of one image of a checked job.
void run(const Job& job, int image, const Simd& simd = best_simd());

}  // namespace nmsfuse::cpu
