// Loops between stored floats and float32, which several kernels share. Highway includes this file once for
// each instruction set, so its guard toggles.
#if defined(TENSORFERRY_KERNEL_FLOATS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TENSORFERRY_KERNEL_FLOATS_INL_H
#undef TENSORFERRY_KERNEL_FLOATS_INL_H
#else
#define TENSORFERRY_KERNEL_FLOATS_INL_H
#endif

#include <hwy/highway.h>

#include <cmath>
#include <cstring>
#include <span>

#include "core/dtype.h"
#include "kernel/float_bits.h"

HWY_BEFORE_NAMESPACE();
namespace tensorferry::HWY_NAMESPACE {
using Floats = std::span<float>;

template <class T>
HWY_INLINE T load(const std::byte* from, std::size_t i) {
  T value;
  std::memcpy(&value, from + i * sizeof(T), sizeof(T));
  return value;
}

HWY_INLINE void store_half(std::byte* to, std::size_t i, std::uint32_t bits) {
  const auto half = static_cast<std::uint16_t>(bits);
  std::memcpy(to + 2 * i, &half, 2);
}

// Rounding to odd lets a second rounding, to a narrower type, give what a single one would.
inline float round_to_odd(double value) {
  const auto nearest = static_cast<float>(value);
  if (nearest == value || std::isnan(value)) return nearest;
  return float_of((bits_of(nearest) - (std::abs(nearest) > std::abs(value) ? 1 : 0)) | 1);
}

inline void upcast(const std::byte* HWY_RESTRICT from, DType dtype, bool rounds_again, Floats to) {
  if (dtype == DType::kBfloat16) {
    for (std::size_t i = 0; i < to.size(); ++i) to[i] = from_bfloat16(load<std::uint16_t>(from, i));
  } else if (dtype == DType::kFloat16) {
    for (std::size_t i = 0; i < to.size(); ++i) to[i] = from_float16(load<std::uint16_t>(from, i));
  } else if (dtype == DType::kFloat32) {
    std::memcpy(to.data(), from, to.size_bytes());
  } else {
    for (std::size_t i = 0; i < to.size(); ++i) {
      const auto value = load<double>(from, i);
      to[i] = rounds_again ? round_to_odd(value) : static_cast<float>(value);
    }
  }
}

// The values must have been rounded to `dtype`.
inline void narrow(Floats from, DType dtype, std::byte* HWY_RESTRICT to) {
  if (dtype == DType::kBfloat16) {
    for (std::size_t i = 0; i < from.size(); ++i) store_half(to, i, bits_of(from[i]) >> 16);
  } else if (dtype == DType::kFloat16) {
    for (std::size_t i = 0; i < from.size(); ++i) store_half(to, i, to_float16(from[i]));
  } else {
    std::memcpy(to, from.data(), from.size_bytes());
  }
}

inline void round_to(DType dtype, Floats values) {
  if (dtype == DType::kBfloat16) {
    for (float& value : values) value = from_bfloat16(to_bfloat16(value));
  } else if (dtype == DType::kFloat16) {
    for (float& value : values) value = from_float16(to_float16(value));
  }
}

}  // namespace tensorferry::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
