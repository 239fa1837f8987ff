// Host twins of csrc/device. These headers include nothing from the standard library, so that a
// kernel builds quickly; the work is done in core/, which is built once.
#pragma once

#include "types.h"
#include "maths.h"
#include "thread.h"
#include "mbarrier.h"
#include "memory.h"
#include "atomic.h"
#include "cluster.h"
#include "peers.h"
#include "launch_control.h"
#include "dependent_launch.h"
#include "tma.h"
#include "mma.h"
#include "wgmma.h"
#include "entry.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))
// Other threads run during any call into the core, which `restrict` would let the compiler ignore.
#define __restrict__

// Only a `while` can run for ever. This lets other threads run, and enforces the time limit.
#define while(...) while (ts::host::count_loop_step(), (__VA_ARGS__))
