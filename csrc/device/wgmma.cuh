// Ordering for warpgroup matrix instructions. The instruction itself names each accumulator
// register, so the compiler prints a wrapper for every shape that a kernel uses.
#pragma once

#define TS_ACC4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])

namespace ts {

TS_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
TS_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Returns when all but the newest `Pending` groups have finished.
template <int Pending> TS_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Ends a basic block, with a loop that never runs: ptxas moves a wait anywhere within one.
TS_DEVICE void hold_order() {
  asm volatile(
      "{ .reg .pred never; .reg .u32 rows; mov.u32 rows, %nctaid.y; setp.eq.u32 never, rows, 2;\n"
      "AGAIN: @never nanosleep.u32 0; @never bra.uni AGAIN; }" ::: "memory");
}

// The same descriptor, as a new value. Otherwise every descriptor derived from it would be computed
// outside the loop, and held in registers.
TS_DEVICE uint64_t afresh(uint64_t descriptor) {
  uint low = uint(descriptor);
  asm volatile("" : "+r"(low));
  return (descriptor & 0xffffffff00000000ull) | low;
}

// Stops the compiler from moving uses of these registers across a fence or a wait.
template <int Count> TS_DEVICE void pin(float* registers) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int Count> TS_DEVICE void pin(uint* registers) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

}  // namespace ts
