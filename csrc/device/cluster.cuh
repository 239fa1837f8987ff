// Reaching the shared memory of a cluster's other blocks. Each address is this block's own, and
// stands for the same offset in block `rank`, which must have started and not yet exited.
#pragma once

namespace ts {

TS_DEVICE uint remote_address(const void* pointer, int rank) {
  uint address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

// Stores a word, and counts its 4 bytes on that block's `barrier`. `rank` may be this block's.
TS_DEVICE void send_word(uint* dst, uint word, uint64_t* barrier, int rank) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                   remote_address(dst, rank)),
               "r"(word), "r"(remote_address(barrier, rank))
               : "memory");
}

}  // namespace ts
