// Conversions for the 16-bit floats. Rounding is to nearest even, and any NaN becomes 0x7fff.
#pragma once

#include "base.h"

namespace ts::host {

enum class Format { bfloat16, float16 };

TS_EXPORT __attribute__((const)) ushort round_to_bfloat16(float x);
TS_EXPORT __attribute__((const)) ushort round_to_float16(float x);
TS_EXPORT __attribute__((const)) float widen_float16(ushort bits);

inline float widen_bfloat16(ushort bits) { return __builtin_bit_cast(float, uint(bits) << 16); }

}  // namespace ts::host
