#include "kernel/arithmetic.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <span>

#include "kernel/float_bits.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernel/arithmetic.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernel/floats-inl.h"

// Highway compiles this once for each instruction set, and the compiler vectorizes the plain loops.
HWY_BEFORE_NAMESPACE();
namespace tensorferry::HWY_NAMESPACE {
using Operation = Step::Operation;

void apply(Step step, Floats values) {
  if (step.operation == Operation::kMultiply) {
    for (float& value : values) value *= step.constant;
  } else if (step.operation == Operation::kDivide) {
    for (float& value : values) value /= step.constant;
  } else if (step.operation == Operation::kAdd) {
    for (float& value : values) value += step.constant;
  }
  round_to(step.result, values);
}

Step inverse(Step step, DType input) {
  if (step.operation == Operation::kMultiply) return {Operation::kDivide, input, step.constant};
  if (step.operation == Operation::kDivide) return {Operation::kMultiply, input, step.constant};
  return {step.operation, input, -step.constant};
}

Loss count_loss(Floats before, Floats after) {
  std::int32_t values = 0;
  std::int32_t overflowed = 0;
  for (std::size_t i = 0; i < before.size(); ++i) {
    const std::uint32_t was = bits_of(before[i]);
    const std::uint32_t is = bits_of(after[i]);
    const std::int32_t changed = (was & ~kFloatSign) <= kFloatInfinity && was != is ? 1 : 0;
    values += changed;
    overflowed += (is & ~kFloatSign) == kFloatInfinity ? changed : 0;
  }
  return {values, overflowed};
}

Loss count_double_loss(const std::byte* before, Floats after) {
  Loss loss;
  for (std::size_t i = 0; i < after.size(); ++i) {
    const auto was = load<double>(before, i);
    if (was != after[i] && !std::isnan(was)) loss += {1, std::isinf(after[i]) ? 1 : 0};
  }
  return loss;
}

Loss run_steps(const std::byte* from, DType dtype, const Steps& steps, std::byte* to, std::int64_t count) {
  constexpr std::int64_t kBlock = 1024;
  const DType result = steps.back().result;
  std::array<float, kBlock> input;
  std::array<float, kBlock> work;
  Loss loss;
  for (std::int64_t done = 0; done < count; done += kBlock) {
    const std::byte* block = from + done * size_of(dtype);
    const Floats before = Floats(input).first(std::min(kBlock, count - done));
    const Floats values = Floats(work).first(before.size());
    upcast(block, dtype, steps.front().result != DType::kFloat32, before);
    std::ranges::copy(before, values.begin());
    for (const Step& step : steps) apply(step, values);
    narrow(values, result, to + done * size_of(result));
    for (std::size_t i = steps.size(); i-- > 0;)
      apply(inverse(steps[i], i > 0 ? steps[i - 1].result : dtype), values);
    Loss lost = dtype == DType::kFloat64 ? count_double_loss(block, values) : count_loss(before, values);
    if (lost.overflowed > 0 && dtype == DType::kFloat16) {
      // The largest float16 values round up to a finite bfloat16, and overflow only on the way back.
      upcast(to + done * size_of(result), result, false, values);
      lost.overflowed = count_loss(before, values).overflowed;
    }
    loss += lost;
  }
  return loss;
}

void run_float8(const std::byte* HWY_RESTRICT codes, float scale, DType dtype, std::byte* HWY_RESTRICT to,
                std::size_t count) {
  if (dtype == DType::kFloat32) {
    for (std::size_t i = 0; i < count; ++i) {
      const float value = from_float8_e4m3fn(load<std::uint8_t>(codes, i)) * scale;
      std::memcpy(to + i * sizeof value, &value, sizeof value);
    }
    return;
  }
  for (std::size_t i = 0; i < count; ++i)
    store_half(to, i, to_bfloat16(from_float8_e4m3fn(load<std::uint8_t>(codes, i)) * scale));
}

template <class Bits>
HWY_INLINE std::int32_t largest_of(const std::byte* elements, std::size_t count) {
  Bits largest = 0;
  for (std::size_t i = 0; i < count; ++i)
    largest =
        std::max(largest, static_cast<Bits>(load<Bits>(elements, i) & std::numeric_limits<Bits>::max()));
  return largest;
}

std::int32_t run_largest(const std::byte* elements, std::int64_t size, std::size_t count) {
  if (size == 1) return largest_of<std::int8_t>(elements, count);
  return size == 2 ? largest_of<std::int16_t>(elements, count) : largest_of<std::int32_t>(elements, count);
}

std::uint32_t run_sum(const std::byte* elements, std::uint32_t first, std::size_t count) {
  std::uint32_t sum = 0;
  std::uint32_t spread = first * 0x9E3779B1U;
  for (std::size_t i = 0; i < count; ++i, spread += 0x9E3779B1U) {
    const std::uint32_t value = load<std::uint16_t>(elements, i) * 0x9E3779B1U;
    const std::uint32_t place = (spread ^ spread >> 15) * 0x85EBCA6BU;
    sum += (value ^ value >> 15) * ((place ^ place >> 13) | 1);
  }
  return sum;
}

}  // namespace tensorferry::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensorferry {

HWY_EXPORT(run_steps);
HWY_EXPORT(run_float8);
HWY_EXPORT(run_largest);
HWY_EXPORT(run_sum);

Loss apply_steps(const std::byte* from, DType dtype, const Steps& steps, std::byte* to, std::int64_t count) {
  return HWY_DYNAMIC_DISPATCH(run_steps)(from, dtype, steps, to, count);
}

void scale_float8(const std::byte* codes, float scale, DType dtype, std::byte* to, std::int64_t count) {
  HWY_DYNAMIC_DISPATCH(run_float8)(codes, scale, dtype, to, count);
}

std::int32_t largest_magnitude(const std::byte* elements, std::int64_t size, std::int64_t count) {
  return HWY_DYNAMIC_DISPATCH(run_largest)(elements, size, count);
}

std::uint32_t sum_by_position(const std::byte* elements, std::int64_t first, std::int64_t count) {
  return HWY_DYNAMIC_DISPATCH(run_sum)(elements, static_cast<std::uint32_t>(first), count);
}

}  // namespace tensorferry
#endif
