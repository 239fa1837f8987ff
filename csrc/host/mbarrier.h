// Twins of device/mbarrier.cuh.
#pragma once

#include "base.h"

namespace ts {

TS_EXPORT void mbarrier_init(uint64_t* barrier, int arrivals);

// Fibers share one coherent memory, so there is nothing to publish.
inline void fence_barrier_init() {}

TS_EXPORT void arrive(uint64_t* barrier);
TS_EXPORT void arrive_remote(uint64_t* barrier, int rank);
TS_EXPORT void expect_bytes(uint64_t* barrier, int bytes);
TS_EXPORT void arrive_expect_bytes(uint64_t* barrier, int bytes);
TS_EXPORT void wait(uint64_t* barrier, int parity);

}  // namespace ts
