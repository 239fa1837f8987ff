// Twins of device/cluster.cuh.
#pragma once

#include "base.h"

namespace ts {

TS_EXPORT void send_word(uint* dst, uint word, uint64_t* barrier, int rank);

}  // namespace ts
