// Shared-memory barriers. Their state is kept aside; their own bytes hold a tag that shows damage.
#include "../mbarrier.h"

#include <cstring>

#include "machine.h"

namespace ts::host {
namespace {

constexpr uint64_t kMbarrierTag = 0xffb1'ffa2'ff93'ff84;
constexpr int kMaxCount = (1 << 20) - 1;

void end_phase_if_done(Mbarrier& barrier) {
  if (barrier.pending_arrivals || barrier.pending_bytes) return;
  barrier.pending_arrivals = barrier.arrivals;
  ++barrier.phase;
  wake(barrier.waiters);
}

}  // namespace

// `owner`'s copy of a barrier in this thread's shared memory.
Mbarrier& find_mbarrier(const uint64_t* pointer, Block& owner, const char* instruction) {
  const int offset = shared_offset(pointer, 8, 8, instruction);
  const auto found = owner.mbarriers.find(offset);
  const bool initialized = found != owner.mbarriers.end();
  if (!initialized || memcmp(owner.shared + offset, &kMbarrierTag, 8)) {
    fault(*self, "%s uses %s of block %d %s.", instruction, mbarrier_name(offset).c_str(), owner.index,
          initialized ? "after it was overwritten" : "before mbarrier_init");
  }
  if (&owner != self->block && found->second.cluster_phase_at_init == cluster->barrier_phase) {
    fault(*self, "%s uses %s of block %d with no cluster barrier since its mbarrier_init.", instruction,
          mbarrier_name(offset).c_str(), owner.index);
  }
  return found->second;
}

Block& running_peer(int rank, const char* instruction) {
  const int size = cluster->launch->cluster_size;
  if (rank < 0 || rank >= size) fault(*self, "%s targets rank %d in a cluster of %d.", instruction, rank, size);
  Block& peer = cluster->blocks[rank];
  if (!peer.live_warps) fault(*self, "%s targets block %d, which has exited.", instruction, peer.index);
  return peer;
}

void count_arrival(const Thread& culprit, Mbarrier& barrier) {
  if (!barrier.pending_arrivals) {
    fault(culprit, "one arrival too many on %s of block %d: its phase has had all %d, with %d bytes outstanding.",
          mbarrier_name(barrier.offset).c_str(), barrier.block->index, barrier.arrivals, barrier.pending_bytes);
  }
  --barrier.pending_arrivals;
  end_phase_if_done(barrier);
}

// Positive when bytes are expected and negative when they land, in either order.
void count_bytes(const Thread& culprit, Mbarrier& barrier, int bytes) {
  const int64_t pending = int64_t(barrier.pending_bytes) + bytes;
  if (pending > kMaxCount || pending < -kMaxCount) {
    fault(culprit, "%s would have %lld bytes outstanding; it can count %d.", mbarrier_name(barrier.offset).c_str(),
          pending, kMaxCount);
  }
  barrier.pending_bytes = int(pending);
  end_phase_if_done(barrier);
}

}  // namespace ts::host

namespace ts {

using namespace host;

void mbarrier_init(uint64_t* barrier, int arrivals) {
  const int offset = shared_offset(barrier, 8, 8, "mbarrier_init");
  if (arrivals < 1 || arrivals > kMaxCount) {
    fault(*self, "mbarrier_init gives %s %d arrivals; it takes 1 to %d.", mbarrier_name(offset).c_str(), arrivals,
          kMaxCount);
  }
  Mbarrier& state = self->block->mbarriers[offset];
  if (!state.waiters.empty())
    fault(*self, "mbarrier_init resets %s while a thread waits on it.", mbarrier_name(offset).c_str());
  state = {self->block, offset, cluster->barrier_phase, arrivals, arrivals, 0, 0, {}};
  memcpy(barrier, &kMbarrierTag, 8);
}

void arrive(uint64_t* barrier) {
  count_arrival(*self, find_mbarrier(barrier, *self->block, "arrive"));
  yield();
}

void arrive_remote(uint64_t* barrier, int rank) {
  count_arrival(*self, find_mbarrier(barrier, running_peer(rank, "arrive_remote"), "arrive_remote"));
  yield();
}

void expect_bytes(uint64_t* barrier, int bytes) {
  if (bytes < 0) fault(*self, "expects %d bytes; the count cannot be negative.", bytes);
  count_bytes(*self, find_mbarrier(barrier, *self->block, "expect_bytes"), bytes);
}

void arrive_expect_bytes(uint64_t* barrier, int bytes) {
  expect_bytes(barrier, bytes);
  arrive(barrier);
}

void wait(uint64_t* barrier, int parity) {
  Mbarrier& state = find_mbarrier(barrier, *self->block, "wait");
  if (parity != 0 && parity != 1) {
    fault(*self, "waits on %s with parity %d; it must be 0 or 1.", mbarrier_name(state.offset).c_str(), parity);
  }
  wait_until(
      state.waiters, [&] { return state.phase % 2 != parity; },
      [&] {
        return text("on %s parity %d (phase %d lacks %d of %d arrivals and %d bytes)",
                    mbarrier_name(state.offset).c_str(), parity, state.phase, state.pending_arrivals, state.arrivals,
                    state.pending_bytes);
      });
}

}  // namespace ts
