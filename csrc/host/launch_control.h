// Twins of device/launch_control.cuh.
#pragma once

#include "base.h"

namespace ts {

namespace host {
TS_EXPORT void try_cancel(uint* answer, uint64_t* barrier, bool multicast);
}

template <bool Multicast> void try_cancel(uint* answer, uint64_t* barrier) { host::try_cancel(answer, barrier, Multicast); }

TS_EXPORT int cancelled_block(uint w0, uint w1, uint w2, uint w3);

}  // namespace ts
