// Twins of device/mma.cuh.
#pragma once

#include "base.h"

namespace ts {

enum class Operand { f16, bf16, tf32, e4m3, e5m2, s8, u8 };

namespace host {
TS_EXPORT void ldmatrix(uint* m, const void* row, int count, bool transposed);
TS_EXPORT void mma(void* d, const uint* a, const uint* b, Operand a_type, Operand b_type);
}  // namespace host

template <int Count, bool Transposed> void ldmatrix(uint* m, const void* row, int further_bytes) {
  static_assert(Count == 2 || Count == 4, "ldmatrix loads 2 or 4 matrices here");
  host::ldmatrix(m, static_cast<const uchar*>(row) + further_bytes, Count, Transposed);
}

template <int Count> void round_to_tf32(uint* words) {
  for (int i = 0; i < Count; ++i) {
    const uint size = words[i] & 0x7fffffff;
    words[i] = size > 0x7f800000 ? 0x7fffe000 : (words[i] + 0x1000) & 0xffffe000;
  }
}

template <Operand A, Operand B, typename Sum> void mma(Sum* d, const uint* a, const uint* b) { host::mma(d, a, b, A, B); }

}  // namespace ts
