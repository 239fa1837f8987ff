// Twins of device/wgmma.cuh, and of the m64nN instructions that a kernel's wrappers hold.
#pragma once

#include "formats.h"

namespace ts {

namespace host {

// `a` is null when A is in shared memory.
TS_EXPORT void wgmma(float* d, const uint* a, int n, Format a_format, Format b_format, bool a_transposed,
                     bool b_transposed, uint64_t a_descriptor, uint64_t b_descriptor, bool accumulates);
TS_EXPORT void wgmma_wait(int pending);

}  // namespace host

TS_EXPORT void wgmma_fence();
TS_EXPORT void wgmma_commit();
template <int Pending> void wgmma_wait() { host::wgmma_wait(Pending); }

inline uint64_t afresh(uint64_t descriptor) { return descriptor; }
inline void hold_order() {}
template <int Count> void pin(float* registers) { asm volatile("" ::"r"(registers) : "memory"); }
template <int Count> void pin(uint* registers) { asm volatile("" ::"r"(registers) : "memory"); }

template <int N, typename T, int TransA, int TransB>
void wgmma_ss(float* d, uint64_t a_descriptor, uint64_t b_descriptor, int accumulate) {
  static_assert(N % 8 == 0 && N >= 8 && N <= 256, "wgmma's N is a multiple of 8, up to 256");
  host::wgmma(d, nullptr, N, T::format, T::format, TransA, TransB, a_descriptor, b_descriptor, accumulate);
}

template <int N, typename T, int TransB> void wgmma_rs(float* d, const uint* a, uint64_t b_descriptor, int accumulate) {
  static_assert(N % 8 == 0 && N >= 8 && N <= 256, "wgmma's N is a multiple of 8, up to 256");
  host::wgmma(d, a, N, T::format, T::format, false, TransB, 0, b_descriptor, accumulate);
}

// The form that fp8 and TF32 have.
template <int N, host::Format A, host::Format B>
void wgmma_k_major(float* d, uint64_t a_descriptor, uint64_t b_descriptor, int accumulate) {
  static_assert(N % 8 == 0 && N >= 8 && N <= 256, "wgmma's N is a multiple of 8, up to 256");
  host::wgmma(d, nullptr, N, A, B, false, false, a_descriptor, b_descriptor, accumulate);
}

}  // namespace ts
