// Instructions that a warp executes together. Between them, its lanes run independently.
#include <cstring>

#include "../thread.h"
#include "machine.h"

namespace ts::host {

// True in the one lane that must carry out the instruction and then call release_warp.
bool gather_warp(const char* instruction) {
  Thread& thread = *self;
  Warp& warp = *thread.warp;
  if (warp.gathered && warp.instruction != instruction && strcmp(warp.instruction, instruction)) {
    fault(thread, "reaches %s while lane %d of its warp is in %s; each needs the whole warp.", instruction,
          __builtin_ctz(warp.gathered), warp.instruction);
  }
  warp.instruction = instruction;
  warp.gathered |= thread.lane_bit();
  if (warp.gathered != warp.live) {
    suspend();
    // Still gathered means woken by leave_warp, not released.
    if (!(warp.gathered & thread.lane_bit())) return false;
  }
  warp.leader = &thread;
  return true;
}

void release_warp() {
  Warp& warp = *self->warp;
  warp.ready |= warp.gathered & ~self->lane_bit();
  warp.gathered = 0;
  warp.leader = nullptr;
}

void require_whole_warp(const char* instruction) {
  const uint live = self->warp->live;
  if (live != ~0u)
    fault(*self, "%s needs all 32 lanes, but only %d are running.", instruction, __builtin_popcount(live));
}

uint64_t shuffle_xor(uint64_t bits, int mask) {
  struct Operands {
    uint64_t sent, received;
    int mask;
  } mine{bits, 0, mask};
  self->operands = &mine;
  as_warp("shuffle_xor", [] {
    require_whole_warp("shuffle_xor");
    const auto of = [](int lane) { return static_cast<Operands*>(const_cast<void*>(self->warp->lanes[lane].operands)); };
    for (int lane = 0; lane < kWarpSize; ++lane) of(lane)->received = of((lane ^ of(lane)->mask) % kWarpSize)->sent;
  });
  return mine.received;
}

// Nobody waits for a lane that has exited.
void leave_warp() {
  Warp& warp = *self->warp;
  warp.live &= ~self->lane_bit();
  if (warp.live && warp.gathered == warp.live) warp.ready |= warp.live & -warp.live;
}

}  // namespace ts::host
