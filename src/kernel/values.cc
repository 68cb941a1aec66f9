#include "kernel/values.h"

#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "kernel/arithmetic.h"
#include "kernel/float_bits.h"

namespace tensorferry {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

template <class T>
T load(const std::byte* elements, std::int64_t i) {
  T value;
  std::memcpy(&value, elements + i * std::int64_t{sizeof value}, sizeof value);
  return value;
}

struct NarrowFloat {
  enum Nans { kNone, kLikeIeee, kAllOnes, kNegativeZero };
  int mantissa_bits;
  int bias;
  Nans nans;
};

// The entries follow the order of DType, from float4_e2m1fn on.
constexpr auto kNarrowFloats = std::to_array<NarrowFloat>({
    {1, 1, NarrowFloat::kNone},
    {4, 3, NarrowFloat::kLikeIeee},
    {3, 7, NarrowFloat::kAllOnes},
    {3, 8, NarrowFloat::kNegativeZero},
    {3, 11, NarrowFloat::kNegativeZero},
    {2, 15, NarrowFloat::kLikeIeee},
    {2, 16, NarrowFloat::kNegativeZero},
});

double narrow_value(int bits, DType dtype) {
  if (dtype == DType::kFloat8E8m0fnu) return bits == 255 ? kNan : std::ldexp(1.0, bits - 127);
  const auto [mantissa_bits, bias, nans] =
      kNarrowFloats.at(static_cast<int>(dtype) - static_cast<int>(DType::kFloat4E2m1fn));
  const int sign = 1 << (info(dtype).bits - 1);
  const int size = bits & (sign - 1);
  const int exponent = size >> mantissa_bits;
  const int mantissa = size - (exponent << mantissa_bits);
  double value = std::ldexp(mantissa + (exponent > 0 ? 1 << mantissa_bits : 0),
                            std::max(exponent, 1) - bias - mantissa_bits);
  if (nans == NarrowFloat::kLikeIeee && exponent == (sign - 1) >> mantissa_bits)
    value = mantissa == 0 ? HUGE_VAL : kNan;
  if ((nans == NarrowFloat::kAllOnes && size == sign - 1) ||
      (nans == NarrowFloat::kNegativeZero && bits == sign))
    return kNan;
  return (bits & sign) != 0 ? -value : value;
}

double integer_value(const std::byte* elements, DType dtype, std::int64_t i) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, elements + i * size_of(dtype), size_of(dtype));
  const int unused = 64 - info(dtype).bits;
  const bool is_signed = dtype >= DType::kInt2 && dtype <= DType::kInt64;
  return is_signed ? static_cast<double>(static_cast<std::int64_t>(bits << unused) >> unused)
                   : static_cast<double>(bits << unused >> unused);
}

template <class Bits>
Specials count_ieee(Bytes elements, Bits infinity) {
  constexpr std::int64_t kSize = sizeof(Bits);
  if (kSize <= 4 && largest_magnitude(elements.data(), kSize, std::ssize(elements) / kSize) < infinity)
    return {};
  std::int32_t nan = 0;
  std::int32_t inf = 0;
  for (std::int64_t i = 0; i < std::ssize(elements) / kSize; ++i) {
    const auto size = static_cast<Bits>(load<Bits>(elements.data(), i) & std::numeric_limits<Bits>::max());
    nan += size > infinity ? 1 : 0;
    inf += size == infinity ? 1 : 0;
  }
  return {nan, inf};
}

}  // namespace

void clear_unused_bits(MutableBytes elements, DType dtype) {
  if (info(dtype).bits >= 8) return;
  const auto mask = static_cast<std::byte>((1 << info(dtype).bits) - 1);
  for (std::byte& element : elements) element &= mask;
}

std::pair<double, double> value_at(const std::byte* elements, DType dtype, std::int64_t i) {
  switch (dtype) {
    case DType::kBfloat16:
      return {from_bfloat16(load<std::uint16_t>(elements, i)), 0};
    case DType::kFloat16:
      return {from_float16(load<std::uint16_t>(elements, i)), 0};
    case DType::kFloat32:
      return {load<float>(elements, i), 0};
    case DType::kFloat64:
      return {load<double>(elements, i), 0};
    case DType::kComplex64:
      return {load<float>(elements, 2 * i), load<float>(elements, 2 * i + 1)};
    case DType::kComplex128:
      return {load<double>(elements, 2 * i), load<double>(elements, 2 * i + 1)};
    default:
      return {is_narrow_float(dtype) ? narrow_value(load<std::uint8_t>(elements, i), dtype)
                                     : integer_value(elements, dtype, i),
              0};
  }
}

Specials count_specials(Bytes elements, DType dtype) {
  if (dtype == DType::kBfloat16) return count_ieee<std::int16_t>(elements, 0x7f80);
  if (dtype == DType::kFloat16) return count_ieee<std::int16_t>(elements, 0x7c00);
  if (dtype == DType::kFloat32 || dtype == DType::kComplex64)
    return count_ieee<std::int32_t>(elements, kFloatInfinity);
  if (dtype >= DType::kFloat64)
    return count_ieee<std::int64_t>(elements, std::bit_cast<std::int64_t>(HUGE_VAL));
  Specials specials;
  if (!is_narrow_float(dtype)) return specials;
  if (dtype == DType::kFloat8E4m3fn && largest_magnitude(elements.data(), 1, std::ssize(elements)) < 0x7f)
    return specials;
  std::array<std::int64_t, 256> seen{};
  for (const std::byte element : elements) ++seen[std::to_integer<int>(element)];
  for (int bits = 0; bits < 256; ++bits) {
    if (std::isnan(narrow_value(bits, dtype))) specials.nan += seen[bits];
    if (std::isinf(narrow_value(bits, dtype))) specials.inf += seen[bits];
  }
  return specials;
}

}  // namespace tensorferry
