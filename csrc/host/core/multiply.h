// One wgmma: its operands, and where they lie in shared memory.
#pragma once

#include "machine.h"

namespace ts::host {

constexpr int kWgmmaM = 64, kWgmmaK = 16;
constexpr int kWarpRows = kWgmmaM / kWarpgroupWarps;
constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpSize;
constexpr int kChunkElements = 8;

struct SharedOperand {
  uint64_t descriptor;
  bool mn_major;
  Format format;

  int field_bytes(int bit) const { return int(descriptor >> bit & 0x3fff) << 4; }
  int swizzle_bytes() const { return 256 >> (descriptor >> 62); }
  bool is_modelled() const { return descriptor >> 62 && !(descriptor >> 49 & 7); }

  // Calls visit(shared offset, mn, k) for each chunk of some rows of M or N. A chunk's eight
  // elements run from (mn, k) along the major dimension. All this counts in 16-bit elements.
  template <typename Visit> void for_each_chunk(int first_row, int rows, Visit visit) const {
    const int start = field_bytes(0) - int(kSharedBase), leading = field_bytes(16), stride = field_bytes(32);
    const int width = swizzle_bytes();
    const int mn_step = mn_major ? kChunkElements : 1, k_step = mn_major ? 1 : kChunkElements;
    for (int mn = first_row; mn < first_row + rows; mn += mn_step) {
      const int along_mn = mn_major ? 2 * mn / width * leading + 2 * mn % width : mn / 8 * stride + mn % 8 * width;
      for (int k = 0; k < kWgmmaK; k += k_step) {
        const int along_k = mn_major ? k / 8 * stride + k % 8 * width : 2 * k;
        visit(swizzled(start + along_mn + along_k, width), mn, k);
      }
    }
  }
};

// What every thread of the warpgroup must agree on.
struct WgmmaInstruction {
  int n;
  bool a_in_registers, accumulates;
  SharedOperand a, b;
};

struct Wgmma {
  WgmmaInstruction instruction;
  int warps_issued = 0;
  bool finished = false;
  struct Registers {
    float* d;
    const uint* a;
    uint a_values[4];
  } registers[kWarpgroupThreads];
};

// Updates every thread's accumulators.
void multiply(const Wgmma& wgmma, const uchar* shared);

}  // namespace ts::host
