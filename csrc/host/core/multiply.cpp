// The arithmetic of wgmma. Operands are decoded once for the warpgroup, into the accumulators' own
// order: in lane l, d[4j] to d[4j+3] are rows l/4 and l/4 + 8, by columns 8j + 2(l%4) and the next.
#include "multiply.h"

#include <cstring>
#include <type_traits>

namespace ts::host {
namespace {

using Quad = float __attribute__((vector_size(16)));
constexpr int kDeepest = 2 * kWgmmaK;
using Row = float[kDeepest];

template <Format format>
using Bits = std::conditional_t<format == Format::tf32, uint,
                                std::conditional_t<format == Format::e4m3 || format == Format::e5m2, uchar, ushort>>;

template <Format format> float widen(Bits<format> bits) {
  if constexpr (format == Format::bfloat16) return widen_bfloat16(bits);
  if constexpr (format == Format::float16) return widen_float16(bits);
  if constexpr (format == Format::e4m3) return widen_e4m3(bits);
  if constexpr (format == Format::e5m2) return widen_e5m2(bits);
  return __builtin_bit_cast(float, uint(bits) >> 13 << 13);
}

// Calls visit(format as a type).
template <typename Visit> void with_format(Format format, Visit visit) {
  switch (format) {
    case Format::bfloat16: return visit(std::integral_constant<Format, Format::bfloat16>());
    case Format::float16: return visit(std::integral_constant<Format, Format::float16>());
    case Format::e4m3: return visit(std::integral_constant<Format, Format::e4m3>());
    case Format::e5m2: return visit(std::integral_constant<Format, Format::e5m2>());
    case Format::tf32: return visit(std::integral_constant<Format, Format::tf32>());
  }
}

template <Format format> void decode_shared(const SharedOperand& operand, int rows, const uchar* shared, Row* values) {
  operand.for_each_chunk(0, rows, [&](int offset, int mn, int k) {
    constexpr int count = kChunkBytes / sizeof(Bits<format>);
    Bits<format> bits[count];
    memcpy(bits, shared + offset, sizeof bits);
    if (operand.mn_major) {
      for (int i = 0; i < count; ++i) values[mn + i][k] = widen<format>(bits[i]);
    } else {
      for (int i = 0; i < count; ++i) values[mn][k / kChunkElements * count + i] = widen<format>(bits[i]);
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

void decode(const Wgmma& wgmma, const uchar* shared, Row* a, Row* b) {
  const WgmmaInstruction& instruction = wgmma.instruction;
  with_format(instruction.a.format, [&](auto format) {
    if (instruction.a_in_registers) return decode_registers<format()>(wgmma, a);
    decode_shared<format()>(instruction.a, kWgmmaM, shared, a);
  });
  with_format(instruction.b.format,
              [&](auto format) { decode_shared<format()>(instruction.b, instruction.n, shared, b); });
}

template <int Depth> Quad dot(const Quad* a, const Quad* b) {
  Quad even = a[0] * b[0], odd = a[1] * b[1];
#pragma GCC unroll 8
  for (int k = 2; k < Depth; k += 2) {
    even += a[k] * b[k];
    odd += a[k + 1] * b[k + 1];
  }
  return even + odd;
}

// Not on the fiber's stack, where each thread that ever waits would make it resident again.
struct Decoded {
  Row a[kWgmmaM], b[256];
  Quad column_pairs[256 / 2][kDeepest];
};
thread_local Decoded decoded;

template <int Depth> void accumulate(const Wgmma& wgmma) {
  auto& [a, b, column_pairs] = decoded;
  const int n = wgmma.instruction.n;
  for (int column = 0; column < n; column += 2) {
    for (int k = 0; k < Depth; ++k) {
      column_pairs[column / 2][k] = Quad{b[column][k], b[column + 1][k], b[column][k], b[column + 1][k]};
    }
  }
  for (int first = 0; first < kWarpgroupThreads; first += 4) {
    const Row &upper = a[upper_row(first)], &lower = a[upper_row(first) + 8];
    Quad row_pair[Depth];
    for (int k = 0; k < Depth; ++k) row_pair[k] = Quad{upper[k], upper[k], lower[k], lower[k]};
    for (int pair = 0; pair < n / 2; ++pair) {
      float* const d = wgmma.registers[first + pair % 4].d + pair / 4 * 4;
      Quad sum = {};
      if (wgmma.instruction.accumulates) memcpy(&sum, d, sizeof sum);
      sum += dot<Depth>(row_pair, column_pairs[pair]);
      memcpy(d, &sum, sizeof sum);
    }
  }
}

}  // namespace

void multiply(const Wgmma& wgmma, const uchar* shared) {
  decode(wgmma, shared, decoded.a, decoded.b);
  with_format(wgmma.instruction.a.format,
              [&](auto format) { accumulate<kDeepest / sizeof(Bits<format()>)>(wgmma); });
}

}  // namespace ts::host
