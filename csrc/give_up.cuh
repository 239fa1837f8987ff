// How a kernel that works with peers stops. Only such a kernel includes this.
#pragma once

#ifdef TS_EMULATOR

template <typename Text> TS_DEVICE void ts::give_up(Text message, const char* function) { ts::fail(message, function); }

#else

// The loader points this at a page of host memory: a byte that says it is full, and then a text.
// Printing would take a call, for which ptxas serializes every wgmma.
extern "C" __device__ volatile char* ts_mailbox = nullptr;
extern "C" __device__ int ts_mailbox_taken = 0;

template <typename Text> TS_DEVICE void ts::give_up(Text message, const char*) {
  constexpr int kLongest = 1024;
  // The host looks several times meanwhile, so it has the reason before the fault can end it.
  constexpr int64_t kGraceNanoseconds = 500'000'000;
  if (!atomicExch(&ts_mailbox_taken, 1)) {
    volatile char* box = ts_mailbox;
#pragma unroll 1
    for (int i = 0; i < kLongest && message[i]; ++i) box[1 + i] = message[i];
    asm volatile("st.release.sys.b8 [%0], 1;" ::"l"(box) : "memory");
  }
  pause_for(kGraceNanoseconds);
  // If ranks share a card and stop together, an assertion or a trap is often never reported to one
  // of them, which then waits for ever. A store to address 0 is.
  asm volatile("st.volatile.global.u32 [%0], 0;" ::"l"(0ull) : "memory");
  pause_for(100 * kGraceNanoseconds);
  __trap();  // With an endless loop here and a full fence above, kernels that never stop were slower.
}

#endif
