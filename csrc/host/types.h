// Twins of device/types.cuh.
#pragma once

#include "formats.h"

using ts::int64_t;
using ts::uchar;
using ts::uint;
using ts::uint64_t;
using ts::ushort;

// Holds a ts::host::TensorMap.
struct alignas(64) CUtensorMap {
  uint64_t opaque[16];
};

struct nv_bfloat16 {
  static constexpr auto format = ts::host::Format::bfloat16;
  ushort bits;
  nv_bfloat16() = default;
  explicit nv_bfloat16(float x) : bits(ts::host::round_to_bfloat16(x)) {}
  explicit operator float() const { return ts::host::widen_bfloat16(bits); }
};

struct half {
  static constexpr auto format = ts::host::Format::float16;
  ushort bits;
  half() = default;
  explicit half(float x) : bits(ts::host::round_to_float16(x)) {}
  explicit operator float() const { return ts::host::widen_float16(bits); }
};

struct __nv_fp8_e4m3 {
  uchar bits;
  __nv_fp8_e4m3() = default;
  explicit __nv_fp8_e4m3(float x) : bits(ts::host::round_to_e4m3(x)) {}
  explicit operator float() const { return ts::host::widen_e4m3(bits); }
};

struct __nv_fp8_e5m2 {
  uchar bits;
  __nv_fp8_e5m2() = default;
  explicit __nv_fp8_e5m2(float x) : bits(ts::host::round_to_e5m2(x)) {}
  explicit operator float() const { return ts::host::widen_e5m2(bits); }
};

namespace ts {

template <typename T> uint pack(float low, float high) { return uint(T(low).bits) | uint(T(high).bits) << 16; }

}  // namespace ts
