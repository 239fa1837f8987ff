// The arithmetic of wgmma. Operands are decoded once for the warpgroup, into the accumulators' own
// order: in lane l, d[4j] to d[4j+3] are rows l/4 and l/4 + 8, by columns 8j + 2(l%4) and the next.
#include "multiply.h"

#include <cstring>

namespace ts::host {
namespace {

using Quad = float __attribute__((vector_size(16)));
using Row = float[kWgmmaK];

template <Format format> float widen(ushort bits) {
  return format == Format::bfloat16 ? widen_bfloat16(bits) : widen_float16(bits);
}

template <Format format> void decode_shared(const SharedOperand& operand, int rows, const uchar* shared, Row* values) {
  operand.for_each_chunk(0, rows, [&](int offset, int mn, int k) {
    ushort bits[kChunkElements];
    memcpy(bits, shared + offset, sizeof bits);
    if (operand.mn_major) {
      for (int i = 0; i < kChunkElements; ++i) values[mn + i][k] = widen<format>(bits[i]);
    } else {
      for (int i = 0; i < kChunkElements; ++i) values[mn][k + i] = widen<format>(bits[i]);
    }
  });
}

int upper_row(int thread) { return thread / kWarpSize * kWarpRows + thread % kWarpSize / 4; }

template <Format format> void decode_registers(const Wgmma& wgmma, Row* values) {
  for (int thread = 0; thread < kWarpgroupThreads; ++thread) {
    for (int j = 0; j < 4; ++j) {
      const uint bits = wgmma.registers[thread].a_values[j];
      float* const pair = &values[upper_row(thread) + j % 2 * 8][j / 2 * 8 + thread % 4 * 2];
      pair[0] = widen<format>(ushort(bits));
      pair[1] = widen<format>(ushort(bits >> 16));
    }
  }
}

template <Format format> void decode(const Wgmma& wgmma, const uchar* shared, Row* a, Row* b) {
  if (wgmma.instruction.a_in_registers) {
    decode_registers<format>(wgmma, a);
  } else {
    decode_shared<format>(wgmma.instruction.a, kWgmmaM, shared, a);
  }
  decode_shared<format>(wgmma.instruction.b, wgmma.instruction.n, shared, b);
}

Quad dot(const Quad* a, const Quad* b) {
  Quad even = a[0] * b[0], odd = a[1] * b[1];
#pragma GCC unroll 8
  for (int k = 2; k < kWgmmaK; k += 2) {
    even += a[k] * b[k];
    odd += a[k + 1] * b[k + 1];
  }
  return even + odd;
}

// Not on the fiber's stack, where each thread that ever waits would make it resident again.
struct Decoded {
  Row a[kWgmmaM], b[256];
  Quad column_pairs[256 / 2][kWgmmaK];
};
thread_local Decoded decoded;

}  // namespace

void multiply(const Wgmma& wgmma, const uchar* shared) {
  auto& [a, b, column_pairs] = decoded;
  const int n = wgmma.instruction.n;
  (wgmma.instruction.format == Format::bfloat16 ? decode<Format::bfloat16> : decode<Format::float16>)(wgmma, shared, a,
                                                                                                      b);
  for (int column = 0; column < n; column += 2) {
    for (int k = 0; k < kWgmmaK; ++k) {
      column_pairs[column / 2][k] = Quad{b[column][k], b[column + 1][k], b[column][k], b[column + 1][k]};
    }
  }
  for (int first = 0; first < kWarpgroupThreads; first += 4) {
    const Row &upper = a[upper_row(first)], &lower = a[upper_row(first) + 8];
    Quad row_pair[kWgmmaK];
    for (int k = 0; k < kWgmmaK; ++k) row_pair[k] = Quad{upper[k], upper[k], lower[k], lower[k]};
    for (int pair = 0; pair < n / 2; ++pair) {
      float* const d = wgmma.registers[first + pair % 4].d + pair / 4 * 4;
      Quad sum = {};
      if (wgmma.instruction.accumulates) memcpy(&sum, d, sizeof sum);
      sum += dot(row_pair, column_pairs[pair]);
      memcpy(d, &sum, sizeof sum);
    }
  }
}

}  // namespace ts::host
