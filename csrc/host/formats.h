// Conversions for the narrow floats. Rounding is to nearest even. In 8 and 16 bits, any NaN gets
// all bits but the sign, and the 8-bit types saturate.
#pragma once

#include "base.h"

namespace ts::host {

enum class Format { bfloat16, float16, e4m3, e5m2, tf32 };

TS_EXPORT __attribute__((const)) ushort round_to_bfloat16(float x);
TS_EXPORT __attribute__((const)) ushort round_to_float16(float x);
TS_EXPORT __attribute__((const)) float widen_float16(ushort bits);
TS_EXPORT __attribute__((const)) uchar round_to_e4m3(float x);
TS_EXPORT __attribute__((const)) uchar round_to_e5m2(float x);
TS_EXPORT __attribute__((const)) float widen_e4m3(uchar bits);
float round_to_tf32(float x);

inline float widen_bfloat16(ushort bits) { return __builtin_bit_cast(float, uint(bits) << 16); }
inline float widen_e5m2(uchar bits) { return widen_float16(ushort(bits << 8)); }

}  // namespace ts::host
