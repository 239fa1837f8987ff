// Matrix instructions that a warp runs alone, on every GPU from sm_80 on.
//
// An operand is made of matrices of 8 rows by 16 bytes, each a word in every lane: lane l holds
// word l % 4 of row l / 4.
#pragma once

namespace ts {

// Lanes 8j to 8j+7 give the aligned rows of matrix j, which lie `further_bytes` past `row`.
// `Transposed` suits only 16-bit values.
template <int Count, bool Transposed> TS_DEVICE void ldmatrix(uint* m, const void* row, int further_bytes) {
  const uint address = shared_address(row) + further_bytes;
#define TS_LDMATRIX(form)                                                                                   \
  if constexpr (Count == 2)                                                                                 \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" form ".shared.b16 {%0, %1}, [%2];"                         \
                 : "=r"(m[0]), "=r"(m[1]) : "r"(address) : "memory");                                       \
  else                                                                                                      \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];"                 \
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(address) : "memory")
  if constexpr (Transposed) {
    TS_LDMATRIX(".trans");
  } else {
    TS_LDMATRIX("");
  }
#undef TS_LDMATRIX
}

// Rounds floats to the nearest TF32, ties away from zero.
template <int Count> TS_DEVICE void round_to_tf32(uint* words) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(words[i]) : "f"(__uint_as_float(words[i])));
}

enum class Operand { f16, bf16, tf32, e4m3, e5m2, s8, u8 };

// Adds to a 16 x 8 piece the product over 32 bytes of K. A's four matrices go down and then along
// K, and B's two, whose rows are the piece's columns, go along K. Lane l holds columns 2 (l % 4)
// and the next, of rows l / 4 and l / 4 + 8. fp8 needs sm_89.
template <Operand A, Operand B, typename Sum> TS_DEVICE void mma(Sum* d, const uint* a, const uint* b) {
#define TS_MMA(shape, sum, constraint, left, right)                                                           \
  if constexpr (A == Operand::left && B == Operand::right)                                                    \
  asm volatile("mma.sync.aligned." #shape ".row.col." #sum "." #left "." #right "." #sum                      \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                             \
               : constraint(d[0]), constraint(d[1]), constraint(d[2]), constraint(d[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  TS_MMA(m16n8k16, f32, "+f", f16, f16);
  TS_MMA(m16n8k16, f32, "+f", bf16, bf16);
  TS_MMA(m16n8k8, f32, "+f", tf32, tf32);
  TS_MMA(m16n8k32, f32, "+f", e4m3, e4m3);
  TS_MMA(m16n8k32, f32, "+f", e4m3, e5m2);
  TS_MMA(m16n8k32, f32, "+f", e5m2, e4m3);
  TS_MMA(m16n8k32, f32, "+f", e5m2, e5m2);
  TS_MMA(m16n8k32, s32, "+r", s8, s8);
  TS_MMA(m16n8k32, s32, "+r", s8, u8);
  TS_MMA(m16n8k32, s32, "+r", u8, s8);
  TS_MMA(m16n8k32, s32, "+r", u8, u8);
#undef TS_MMA
}

}  // namespace ts
