// ldmatrix and mma.sync, which finish before any lane goes on.
#include "../mma.h"

#include <cstring>

#include "machine.h"

namespace ts::host {
namespace {

constexpr int kPieceRows = 16, kPieceColumns = 8, kMostDepth = 32;

struct LdmatrixOperands {
  uint* m;
  const uchar* row;
};

struct MmaOperands {
  void* d;
  const uint *a, *b;
};

template <typename Operands> const Operands& operands_of(int lane) {
  return *static_cast<const Operands*>(self->warp->lanes[lane].operands);
}

void load_matrices(int count, bool transposed) {
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int matrix = 0; matrix < count; ++matrix) {
      ushort pair[2];
      for (int half = 0; half < 2; ++half) {
        const int across = lane % 4 * 2 + half, down = lane / 4;
        const uchar* row = operands_of<LdmatrixOperands>(8 * matrix + (transposed ? across : down)).row;
        memcpy(pair + half, row + 2 * (transposed ? down : across), 2);
      }
      memcpy(operands_of<LdmatrixOperands>(lane).m + matrix, pair, 4);
    }
  }
}

int elements_in_word(Operand type) { return type == Operand::tf32 ? 1 : type <= Operand::bf16 ? 2 : 4; }

float element_of(uint word, int index, Operand type) {
  const uint bits = word >> 32 / elements_in_word(type) * index;
  switch (type) {
    case Operand::f16: return widen_float16(ushort(bits));
    case Operand::bf16: return widen_bfloat16(ushort(bits));
    case Operand::tf32: return __builtin_bit_cast(float, bits & 0xffffe000);
    case Operand::e4m3: return widen_e4m3(uchar(bits));
    case Operand::e5m2: return widen_e5m2(uchar(bits));
    case Operand::s8: return static_cast<signed char>(bits);
    default: return uchar(bits);
  }
}

// A float holds the sum of 32 products of 8-bit integers exactly.
void multiply_piece(Operand a_type, Operand b_type) {
  const int in_word = elements_in_word(a_type), depth = 8 * in_word;
  float a[kPieceRows][kMostDepth], b[kMostDepth][kPieceColumns], sums[kPieceRows][kPieceColumns] = {};
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const MmaOperands& held = operands_of<MmaOperands>(lane);
    for (int half = 0; half < 2; ++half) {
      for (int i = 0; i < in_word; ++i) {
        const int k = (4 * half + lane % 4) * in_word + i;
        a[lane / 4][k] = element_of(held.a[2 * half], i, a_type);
        a[lane / 4 + 8][k] = element_of(held.a[2 * half + 1], i, a_type);
        b[k][lane / 4] = element_of(held.b[half], i, b_type);
      }
    }
  }
  for (int row = 0; row < kPieceRows; ++row) {
    for (int k = 0; k < depth; ++k) {
      for (int column = 0; column < kPieceColumns; ++column) sums[row][column] += a[row][k] * b[k][column];
    }
  }
  for (int lane = 0; lane < kWarpSize; ++lane) {
    void* const d = operands_of<MmaOperands>(lane).d;
    for (int i = 0; i < 4; ++i) {
      const float sum = sums[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
      if (a_type >= Operand::s8) {
        static_cast<uint*>(d)[i] += uint(int(sum));
      } else {
        static_cast<float*>(d)[i] += sum;
      }
    }
  }
}

}  // namespace

void ldmatrix(uint* m, const void* row, int count, bool transposed) {
  shared_offset(row, kChunkBytes, kChunkBytes, "ldmatrix");
  if (self->lane() < 8 * count) check_access(row, kChunkBytes, kChunkBytes, false);
  check_access(m, count * sizeof(uint), sizeof(uint), true);
  LdmatrixOperands operands{m, static_cast<const uchar*>(row)};
  self->operands = &operands;
  as_warp("ldmatrix", [=] {
    require_whole_warp("ldmatrix");
    load_matrices(count, transposed);
  });
}

void mma(void* d, const uint* a, const uint* b, Operand a_type, Operand b_type) {
  check_access(d, 4 * sizeof(uint), sizeof(uint), true);
  MmaOperands operands{d, a, b};
  self->operands = &operands;
  as_warp("mma", [=] {
    require_whole_warp("mma");
    multiply_piece(a_type, b_type);
  });
}

}  // namespace ts::host
