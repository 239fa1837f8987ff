// Cluster launch control, which only sm_100a has: taking over the work of a cluster that has not
// started. Nothing here is compiled unless it is called.
#pragma once

namespace ts {

// Writes a 16-byte answer, and counts it on `barrier`: with `Multicast`, in every block of the cluster.
template <bool Multicast> TS_DEVICE void try_cancel(uint* answer, uint64_t* barrier) {
#define TS_TRY_CANCEL(to)                                                                                     \
  asm volatile("clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes" to ".b128 [%0], [%1];" \
               ::"r"(shared_address(answer)), "r"(shared_address(barrier)) : "memory")
  if constexpr (Multicast) {
    TS_TRY_CANCEL(".multicast::cluster::all");
  } else {
    TS_TRY_CANCEL("");
  }
#undef TS_TRY_CANCEL
}

// The first block of the cluster that an answer's four words say was cancelled, or -1 if none was.
TS_DEVICE int cancelled_block(uint w0, uint w1, uint w2, uint w3) {
  int block = -1;
  asm("{ .reg .b128 answer; .reg .pred cancelled;\n"
      "  mov.b128 answer, {%1, %2};\n"
      "  clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 cancelled, answer;\n"
      "  @cancelled clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 %0, answer; }"
      : "+r"(block)
      : "l"(uint64_t(w1) << 32 | w0), "l"(uint64_t(w3) << 32 | w2));
  return block;
}

}  // namespace ts
