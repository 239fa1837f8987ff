// Shared-memory barriers. A phase ends when no arrival and no byte is outstanding.
#pragma once

namespace ts {

TS_DEVICE void mbarrier_init(uint64_t* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

// Publishes initialized barriers to the copy engine and the cluster, at the next block or cluster sync.
TS_DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

TS_DEVICE void arrive(uint64_t* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// Arrives on block `rank`'s copy of the barrier. `.release.cluster` would cost a GPU-wide fence.
TS_DEVICE void arrive_remote(uint64_t* barrier, int rank) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
      "  mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(shared_address(barrier)), "r"(rank)
      : "memory");
}

// Holds the phase open until `bytes` more bytes land.
TS_DEVICE void expect_bytes(uint64_t* barrier, int bytes) {
  asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
               : "memory");
}

TS_DEVICE void arrive_expect_bytes(uint64_t* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
               : "memory");
}

// Blocks until the phase of this parity has ended. A fresh barrier passes parity 1.
TS_DEVICE void wait(uint64_t* barrier, int parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "RETRY: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "  @!done bra RETRY; }" ::"r"(shared_address(barrier)), "r"(parity)
      : "memory");
}

}  // namespace ts
