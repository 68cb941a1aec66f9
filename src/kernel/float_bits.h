// Conversions between float32 and the narrower floats. They have no branches, so loops over them vectorize.
// Highway's own demotions truncate on some targets, and these round to nearest even on all.
#pragma once
#include <bit>
#include <cstdint>

namespace tensorferry {

inline constexpr std::uint32_t kFloatSign = 0x8000'0000;
inline constexpr std::uint32_t kFloatInfinity = 0x7f80'0000;
inline constexpr std::uint32_t kFloatQuiet = 0x0040'0000;

[[gnu::always_inline]] inline std::uint32_t bits_of(float value) {
  return std::bit_cast<std::uint32_t>(value);
}
[[gnu::always_inline]] inline float float_of(std::uint32_t bits) { return std::bit_cast<float>(bits); }

[[gnu::always_inline]] inline float from_bfloat16(std::uint32_t bits) { return float_of(bits << 16); }

[[gnu::always_inline]] inline std::uint32_t to_bfloat16(float value) {
  const std::uint32_t bits = bits_of(value);
  const std::uint32_t rounded = bits + 0x7fff + ((bits >> 16) & 1);
  return ((bits & ~kFloatSign) > kFloatInfinity ? bits | kFloatQuiet : rounded) >> 16;
}

[[gnu::always_inline]] inline float from_float16(std::uint32_t bits) {
  const std::uint32_t size = bits & 0x7fff;
  const std::uint32_t subnormal = bits_of(static_cast<float>(static_cast<std::int32_t>(size)) * 0x1p-24F);
  const std::uint32_t normal = (size << 13) + (size >= 0x7c00 ? 224U << 23 : 112U << 23);
  return float_of((size < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

[[gnu::always_inline]] inline std::uint32_t to_float16(float value) {
  const std::uint32_t size = bits_of(value) & ~kFloatSign;
  // Next to 0.5, a float32's last place equals that of a float16 subnormal, so the addition does the
  // rounding.
  const std::uint32_t subnormal = bits_of(float_of(size) + 0.5F) - bits_of(0.5F);
  const std::uint32_t normal = (size - (112U << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
  const std::uint32_t finite = size < bits_of(0x1p-14F) ? subnormal : normal;
  const std::uint32_t special = size > kFloatInfinity ? 0x7e00 : 0x7c00;
  return (size < bits_of(65536.0F) ? finite : special) | (bits_of(value) & kFloatSign) >> 16;
}

[[gnu::always_inline]] inline float from_float8_e4m3fn(std::uint32_t bits) {
  const std::uint32_t size = bits & 0x7f;
  const std::uint32_t subnormal = bits_of(static_cast<float>(static_cast<std::int32_t>(size)) * 0x1p-9F);
  const std::uint32_t normal = size == 0x7f ? kFloatInfinity | kFloatQuiet : (size << 20) + (120U << 23);
  return float_of((size < 8 ? subnormal : normal) | (bits & 0x80) << 24);
}

// `value` is from 0 to 448.
[[gnu::always_inline]] inline std::uint32_t to_float8_e4m3fn(float value) {
  const std::uint32_t bits = bits_of(value);
  const std::uint32_t subnormal = bits_of(value + 0x1p14F) - bits_of(0x1p14F);
  const std::uint32_t normal = (bits - (120U << 23) + 0x7ffff + ((bits >> 20) & 1)) >> 20;
  return bits < bits_of(0x1p-6F) ? subnormal : normal;
}

}  // namespace tensorferry
