// Twins of device/dependent_launch.cuh.
#pragma once

#include "base.h"

namespace ts {

TS_EXPORT void wait_for_previous_kernel();
TS_EXPORT void allow_next_kernel();

}  // namespace ts
