#include "kernel/sums.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

#include "kernel/float_bits.h"
#include "kernel/values.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernel/sums.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

// The compiler vectorizes the element-wise loops. It may not reorder a sum, so those use Highway's vectors.
HWY_BEFORE_NAMESPACE();
namespace tensorferry::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

// A sum is kept in this many parts, however many lanes a vector has.
constexpr std::size_t kParts = 8;
constexpr std::int64_t kSumBlock = 512;
using Parts = std::array<double, kParts>;
using SumBlock = std::array<double, kSumBlock>;
using Doubles = hn::CappedTag<double, kParts>;

template <class T>
HWY_INLINE T element(const std::byte* from, std::int64_t i) {
  T value;
  std::memcpy(&value, from + i * std::int64_t{sizeof(T)}, sizeof(T));
  return value;
}

template <class T>
HWY_INLINE void put(std::byte* to, std::int64_t i, T value) {
  std::memcpy(to + i * std::int64_t{sizeof(T)}, &value, sizeof(T));
}

// Adds `count` values, from the one at `first` on, to `to`, or stores them there.
template <bool kAdds>
HWY_INLINE void take(const FloatRun& run, std::int64_t first, std::int64_t count, double* HWY_RESTRICT to) {
  const std::byte* HWY_RESTRICT from = run.data;
  if (run.dtype == DType::kBfloat16) {
    for (std::int64_t i = 0; i < count; ++i)
      to[i] = (kAdds ? to[i] : -0.0) + from_bfloat16(element<std::uint16_t>(from, first + i));
  } else if (run.dtype == DType::kFloat16) {
    for (std::int64_t i = 0; i < count; ++i)
      to[i] = (kAdds ? to[i] : -0.0) + from_float16(element<std::uint16_t>(from, first + i));
  } else if (run.dtype == DType::kFloat32) {
    for (std::int64_t i = 0; i < count; ++i) to[i] = (kAdds ? to[i] : -0.0) + element<float>(from, first + i);
  } else {
    for (std::int64_t i = 0; i < count; ++i)
      to[i] = (kAdds ? to[i] : -0.0) + element<double>(from, first + i);
  }
}

// The error of multiplying by the reciprocal is far below a float32's last place.
HWY_INLINE void store_means(const double* HWY_RESTRICT sums, std::int64_t count, double inputs, DType dtype,
                            std::byte* HWY_RESTRICT to) {
  const double share = 1 / inputs;
  if (dtype == DType::kBfloat16) {
    for (std::int64_t i = 0; i < count; ++i)
      put(to, i, static_cast<std::uint16_t>(to_bfloat16(static_cast<float>(sums[i] * share))));
  } else if (dtype == DType::kFloat16) {
    for (std::int64_t i = 0; i < count; ++i)
      put(to, i, static_cast<std::uint16_t>(to_float16(static_cast<float>(sums[i] * share))));
  } else if (dtype == DType::kFloat32) {
    for (std::int64_t i = 0; i < count; ++i) put(to, i, static_cast<float>(sums[i] * share));
  } else {
    for (std::int64_t i = 0; i < count; ++i) put(to, i, sums[i] / inputs);
  }
}

void run_mean(std::span<const FloatRun> inputs, std::int64_t count, DType dtype, std::byte* to) {
  alignas(64) SumBlock sums;
  const std::int64_t size = size_of(dtype);
  for (std::int64_t done = 0; done < count; done += kSumBlock) {
    const std::int64_t taken = std::min(kSumBlock, count - done);
    take<false>(inputs.front(), done, taken, sums.data());
    for (const FloatRun& input : inputs.subspan(1)) take<true>(input, done, taken, sums.data());
    store_means(sums.data(), taken, static_cast<double>(inputs.size()), dtype, to + done * size);
  }
}

void run_add(const FloatRun& values, std::span<double> sums) {
  take<true>(values, 0, std::ssize(sums), sums.data());
}

// Fills `block` with the values from the one at `first` on, and then with zeros. Returns how many there are.
HWY_NOINLINE std::int64_t load_block(const FloatRun& run, std::int64_t first, std::int64_t end,
                                     SumBlock& block) {
  const std::int64_t count = std::min(kSumBlock, end - first);
  take<false>(run, first, count, block.data());
  std::fill(block.begin() + count, block.end(), 0.0);
  return count;
}

double sum_of(const Parts& parts) { return std::accumulate(parts.begin(), parts.end(), 0.0); }

Magnitudes run_magnitudes(const FloatRun& values, std::int64_t count) {
  const Doubles tag;
  const auto infinity = hn::Set(tag, HUGE_VAL);
  alignas(64) SumBlock block;
  Parts squares{};
  auto largest = hn::Zero(tag);
  std::size_t zeros = 0;
  std::size_t not_nan = 0;
  std::size_t inf = 0;
  for (std::int64_t done = 0; done < count; done += kSumBlock) {
    load_block(values, done, count, block);
    for (std::size_t part = 0; part < kParts; part += hn::Lanes(tag)) {
      auto sum = hn::LoadU(tag, &squares[part]);
      for (std::size_t i = part; i < block.size(); i += kParts) {
        const auto size = hn::Abs(hn::LoadU(tag, &block[i]));
        zeros += hn::CountTrue(tag, hn::Eq(size, hn::Zero(tag)));
        not_nan += hn::CountTrue(tag, hn::Le(size, infinity));
        inf += hn::CountTrue(tag, hn::Eq(size, infinity));
        const auto finite = hn::IfThenElseZero(hn::Lt(size, infinity), size);
        sum = hn::Add(sum, hn::Mul(finite, finite));
        largest = hn::Max(largest, finite);
      }
      hn::StoreU(sum, tag, &squares[part]);
    }
  }
  const std::int64_t padded = round_up(count, kSumBlock);
  return {sum_of(squares), hn::GetLane(hn::MaxOfLanes(tag, largest)),
          static_cast<std::int64_t>(zeros) - (padded - count), padded - static_cast<std::int64_t>(not_nan),
          static_cast<std::int64_t>(inf)};
}

Gaps run_gaps(const FloatRun& first, const FloatRun& second, std::int64_t count,
              const std::optional<Tolerance>& tolerance) {
  const Doubles tag;
  const auto absolute = hn::Set(tag, tolerance.value_or(Tolerance()).absolute);
  const auto relative = hn::Set(tag, tolerance.value_or(Tolerance()).relative);
  const auto one = hn::Set(tag, 1.0);
  alignas(64) SumBlock left;
  alignas(64) SumBlock right;
  std::array<Parts, 4> sums{};
  auto max_abs = hn::Zero(tag);
  auto max_rel = hn::Zero(tag);
  std::size_t values = 0;
  for (std::int64_t done = 0; done < count; done += kSumBlock) {
    load_block(first, done, count, left);
    load_block(second, done, count, right);
    for (std::size_t part = 0; part < kParts; part += hn::Lanes(tag)) {
      auto aa = hn::LoadU(tag, &sums[0][part]);
      auto bb = hn::LoadU(tag, &sums[1][part]);
      auto ab = hn::LoadU(tag, &sums[2][part]);
      auto gaps = hn::LoadU(tag, &sums[3][part]);
      for (std::size_t i = part; i < left.size(); i += kParts) {
        const auto a = hn::LoadU(tag, &left[i]);
        const auto b = hn::LoadU(tag, &right[i]);
        const auto gap = hn::Abs(hn::Sub(a, b));
        aa = hn::Add(aa, hn::Mul(a, a));
        bb = hn::Add(bb, hn::Mul(b, b));
        ab = hn::Add(ab, hn::Mul(a, b));
        gaps = hn::Add(gaps, hn::Mul(gap, gap));
        max_abs = hn::Max(max_abs, gap);
        max_rel = hn::Max(max_rel, hn::IfThenElseZero(hn::Gt(gap, hn::Zero(tag)), hn::Div(gap, hn::Abs(b))));
        const auto is_past = hn::Gt(gap, hn::Add(absolute, hn::Mul(relative, hn::Abs(b))));
        // Two zeros may differ in their sign.
        const auto other_sign = hn::Lt(hn::CopySign(one, hn::Xor(a, b)), one);
        values += hn::CountTrue(tag, tolerance ? is_past : hn::Or(is_past, other_sign));
      }
      hn::StoreU(aa, tag, &sums[0][part]);
      hn::StoreU(bb, tag, &sums[1][part]);
      hn::StoreU(ab, tag, &sums[2][part]);
      hn::StoreU(gaps, tag, &sums[3][part]);
    }
  }
  return {{sum_of(sums[0]), sum_of(sums[1]), sum_of(sums[2]), sum_of(sums[3])},
          static_cast<std::int64_t>(values),
          hn::GetLane(hn::MaxOfLanes(tag, max_abs)),
          hn::GetLane(hn::MaxOfLanes(tag, max_rel))};
}

}  // namespace tensorferry::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensorferry {
namespace {

Magnitudes magnitudes_of_repeats(const std::byte* element, DType dtype, std::int64_t repeats) {
  const auto [real, imaginary] = value_at(element, dtype, 0);
  if (std::isnan(real) || std::isnan(imaginary)) return {.nan = repeats};
  const double size = imaginary == 0 ? std::abs(real) : std::hypot(real, imaginary);
  if (std::isinf(size)) return {.inf = repeats};
  return {size * size * static_cast<double>(repeats), size, size == 0 ? repeats : 0};
}

}  // namespace

HWY_EXPORT(run_mean);
HWY_EXPORT(run_add);
HWY_EXPORT(run_magnitudes);
HWY_EXPORT(run_gaps);

void mean_values(std::span<const FloatRun> inputs, std::int64_t count, DType dtype, std::byte* to) {
  HWY_DYNAMIC_DISPATCH(run_mean)(inputs, count, dtype, to);
}

void add_values(const FloatRun& values, std::span<double> sums) {
  HWY_DYNAMIC_DISPATCH(run_add)(values, sums);
}

void Magnitudes::operator+=(const Magnitudes& other) {
  squares += other.squares;
  largest = std::max(largest, other.largest);
  zeros += other.zeros;
  nan += other.nan;
  inf += other.inf;
}

Magnitudes measure_values(Bytes elements, DType dtype) {
  const std::int64_t size = size_of(dtype);
  if (is_wide_float(dtype))
    return HWY_DYNAMIC_DISPATCH(run_magnitudes)({elements.data(), dtype}, std::ssize(elements) / size);
  Magnitudes all;
  if (size > 1) {
    for (std::int64_t at = 0; at < std::ssize(elements); at += size)
      all += magnitudes_of_repeats(&elements[at], dtype, 1);
    return all;
  }
  std::array<std::int64_t, 256> seen{};
  for (const std::byte element : elements) ++seen[std::to_integer<int>(element)];
  for (int bits = 0; bits < 256; ++bits) {
    const auto element = static_cast<std::byte>(bits);
    if (seen[bits] > 0) all += magnitudes_of_repeats(&element, dtype, seen[bits]);
  }
  return all;
}

void InnerProducts::operator+=(const InnerProducts& other) {
  aa += other.aa;
  bb += other.bb;
  ab += other.ab;
  gap += other.gap;
}

double InnerProducts::relative_l2() const { return gap == 0 ? 0 : std::sqrt(gap / bb); }

double InnerProducts::cosine() const {
  return gap == 0 ? 1 : std::clamp(ab / (std::sqrt(aa) * std::sqrt(bb)), -1.0, 1.0);
}

std::optional<Gaps> measure_gaps(const FloatRun& a, const FloatRun& b, std::int64_t count,
                                 const std::optional<Tolerance>& tolerance) {
  const Gaps gaps = HWY_DYNAMIC_DISPATCH(run_gaps)(a, b, count, tolerance);
  return std::isfinite(gaps.products.aa + gaps.products.bb) ? std::optional(gaps) : std::nullopt;
}

}  // namespace tensorferry
#endif
