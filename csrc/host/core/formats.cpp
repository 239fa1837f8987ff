#include "../formats.h"

namespace ts::host {
namespace {

constexpr ushort kNan = 0x7fff;
constexpr uint kFloatInfinity = 0x7f800000;

uint bits_of(float x) { return __builtin_bit_cast(uint, x); }
float float_of(uint bits) { return __builtin_bit_cast(float, bits); }

uint shift_to_nearest_even(uint value, int shift) {
  return (value + (1u << (shift - 1)) - 1 + (value >> shift & 1)) >> shift;
}

template <int FractionBits, int Bias> uchar round_to_fp8(float x, float largest) {
  if (x != x) return 0x7f;
  const uint sign = bits_of(x) >> 24 & 0x80;
  const float size = __builtin_fminf(__builtin_fabsf(x), largest);
  // Floats near this one are as far apart as the type's subnormals, so the addition does the rounding.
  const float spaced = float_of((127 + 24 - Bias - FractionBits) << 23);
  if (size < float_of((128 - Bias) << 23)) return uchar(sign | (bits_of(size + spaced) - bits_of(spaced)));
  return uchar(sign | shift_to_nearest_even(bits_of(size) - ((127 - Bias) << 23), 23 - FractionBits));
}

}  // namespace

ushort round_to_bfloat16(float x) { return x != x ? kNan : ushort(shift_to_nearest_even(bits_of(x), 16)); }

ushort round_to_float16(float x) {
  if (x != x) return kNan;
  const uint sign = bits_of(x) >> 16 & 0x8000;
  const float size = __builtin_fabsf(x);
  if (size >= 65520.0f) return ushort(sign | 0x7c00);
  // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
  if (size < 0x1p-14f) return ushort(sign | (bits_of(size + 0.5f) - bits_of(0.5f)));
  return ushort(sign | shift_to_nearest_even(bits_of(size) - ((127 - 15) << 23), 13));
}

float widen_float16(ushort bits) {
  const uint sign = uint(bits & 0x8000) << 16, size = bits & 0x7fff;
  if (size < 0x400) return float_of(sign | bits_of(float(size) * 0x1p-24f));
  if (size >= 0x7c00) return float_of(sign | kFloatInfinity | size << 13);
  return float_of(sign | ((size << 13) + ((127 - 15) << 23)));
}

uchar round_to_e4m3(float x) { return round_to_fp8<3, 7>(x, 448.0f); }
uchar round_to_e5m2(float x) { return round_to_fp8<2, 15>(x, 57344.0f); }

// A float16 with the same fields is 256 times smaller. The last exponent holds numbers and one NaN.
float widen_e4m3(uchar bits) {
  return widen_float16((bits & 0x7f) == 0x7f ? kNan : ushort((bits & 0x80) << 8 | (bits & 0x7f) << 7)) * 256.0f;
}

float round_to_tf32(float x) { return x != x ? x : float_of(shift_to_nearest_even(bits_of(x), 13) << 13); }

}  // namespace ts::host
