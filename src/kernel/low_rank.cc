#include "kernel/low_rank.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "kernel/float_bits.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernel/low_rank.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

// Highway compiles this once for each instruction set, and the compiler vectorizes the plain loops.
HWY_BEFORE_NAMESPACE();
namespace tensorferry::HWY_NAMESPACE {
namespace {
namespace hn = hwy::HWY_NAMESPACE;

// This many columns of `right` stay in the L1 cache while all lines use them.
constexpr std::int64_t kPanel = 256;
constexpr std::size_t kLinesAtOnce = 4;
using Panel = std::array<float, kPanel>;

// The levels of NormalFloat4, from the QLoRA paper.
constexpr std::array kLevels{-1.0F,
                             -0.6961928009986877F,
                             -0.5250730514526367F,
                             -0.39491748809814453F,
                             -0.28444138169288635F,
                             -0.18477343022823334F,
                             -0.09105003625154495F,
                             0.0F,
                             0.07958029955625534F,
                             0.16093020141124725F,
                             0.24611230194568634F,
                             0.33791524171829224F,
                             0.44070982933044434F,
                             0.5626170039176941F,
                             0.7229568362236023F,
                             1.0F};

// Returns, for each level but the last, the largest value that is no nearer to the next one in float32
// arithmetic.
std::array<float, 16> level_borders() {
  std::array<float, 16> borders{};
  for (std::size_t i = 0; i + 1 < kLevels.size(); ++i) {
    float border = (kLevels[i] + kLevels[i + 1]) / 2 + 1e-6F;
    while (border - kLevels[i] > kLevels[i + 1] - border) border = std::nextafter(border, -1.0F);
    borders[i] = border;
  }
  return borders;
}

template <DType kType>
HWY_INLINE float load(const std::byte* from, std::int64_t i) {
  std::conditional_t<kType == DType::kFloat32, std::uint32_t, std::uint16_t> bits;
  std::memcpy(&bits, from + i * sizeof bits, sizeof bits);
  if constexpr (kType == DType::kFloat32) return float_of(bits);
  return kType == DType::kBfloat16 ? from_bfloat16(bits) : from_float16(bits);
}

template <DType kType>
HWY_INLINE void store(float value, std::byte* to, std::int64_t i) {
  if constexpr (kType == DType::kFloat32) {
    std::memcpy(to + 4 * i, &value, 4);
  } else {
    const auto half =
        static_cast<std::uint16_t>(kType == DType::kBfloat16 ? to_bfloat16(value) : to_float16(value));
    std::memcpy(to + 2 * i, &half, 2);
  }
}

// A NaN here comes from arithmetic on values of the type, so its payload cannot carry into the exponent.
template <DType kType>
HWY_INLINE float rounded(float value) {
  const std::uint32_t bits = bits_of(value);
  if constexpr (kType == DType::kBfloat16)
    return float_of((bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff'0000);
  return kType == DType::kFloat16 ? from_float16(to_float16(value)) : value;
}

// Calls `action` with the dtype as a constant.
HWY_INLINE void with_type(DType dtype, const auto& action) {
  if (dtype == DType::kBfloat16) return action(std::integral_constant<DType, DType::kBfloat16>());
  if (dtype == DType::kFloat16) return action(std::integral_constant<DType, DType::kFloat16>());
  action(std::integral_constant<DType, DType::kFloat32>());
}

void upcast(const std::byte* HWY_RESTRICT from, DType dtype, float* HWY_RESTRICT to, std::int64_t count) {
  with_type(dtype, [&](auto type) HWY_ATTR {
    for (std::int64_t i = 0; i < count; ++i) to[i] = load<type>(from, i);
  });
}

void narrow(const float* HWY_RESTRICT from, DType dtype, std::byte* HWY_RESTRICT to, std::int64_t count) {
  with_type(dtype, [&](auto type) HWY_ATTR {
    for (std::int64_t i = 0; i < count; ++i) store<type>(from[i], to, i);
  });
}

// Calls visit(group, start, stop) for each run of [0, count) that lies in one group, when 0 is index `first`.
HWY_INLINE void for_each_group(Grouping grouping, std::int64_t first, std::int64_t count, const auto& visit) {
  std::int64_t group = grouping.group_of(first);
  const std::int64_t groups = grouping.period / grouping.tile;
  for (std::int64_t start = 0, stop = grouping.tile - first % grouping.tile; start < count;) {
    visit(group, start, std::min(stop, count));
    start = stop;
    stop += grouping.tile;
    group = group + 1 < groups ? group + 1 : 0;
  }
}

// Bisects the borders. Each step halves the candidates, so the choices nest in place of a look-up.
template <std::size_t kFirst, std::size_t kCount>
HWY_INLINE float nearest_level(float value, const std::array<float, 16>& borders,
                               const std::array<float, 16>& levels) {
  if constexpr (kCount == 1) {
    return levels[kFirst];
  } else {
    const float low = nearest_level<kFirst, kCount / 2>(value, borders, levels);
    const float high = nearest_level<kFirst + kCount / 2, kCount / 2>(value, borders, levels);
    return value > borders[kFirst + kCount / 2 - 1] ? high : low;
  }
}

template <DType kType>
void to_levels(float* HWY_RESTRICT values, std::int64_t count, QuantType type) {
  if (type == QuantType::kNf4) {
    static const std::array<float, 16> known_borders = level_borders();
    const std::array<float, 16> borders = known_borders;
    std::array<float, 16> levels{};
    std::ranges::transform(kLevels, levels.begin(),
                           [](float level) HWY_ATTR { return rounded<kType>(level); });
    for (std::int64_t i = 0; i < count; ++i) values[i] = nearest_level<0, 16>(values[i], borders, levels);
  } else if (type == QuantType::kFloat8) {
    for (std::int64_t i = 0; i < count; ++i) {
      // Next to `large`, a float32's last place is that of the 8-bit float, so the addition does the
      // rounding.
      const float size = std::min(std::abs(values[i]), 448.0F);
      const float large = std::max(float_of(bits_of(size) & kFloatInfinity), 0x1p-6F) * 0x1p20F;
      values[i] = std::copysign(size + large - large, values[i]);
    }
  } else {
    constexpr float kLarge = 0x1.8p23F;
    const float most = type == QuantType::kInt8 ? 127 : 7;
    for (std::int64_t i = 0; i < count; ++i)
      values[i] = std::min(std::max(values[i], -most - 1), most) + kLarge - kLarge;
  }
}

template <DType kType>
void requantize(float* HWY_RESTRICT values, const float* HWY_RESTRICT scales, std::int64_t count,
                const LineFormat& format) {
  const float fold = format.quantizer.fold;
  if (fold != 1 || format.from != kType) {
    for (std::int64_t i = 0; i < count; ++i) values[i] = rounded<kType>(values[i] * fold);
  }
  for (std::int64_t i = 0; i < count; ++i) values[i] = rounded<kType>(values[i] / scales[i]);
  to_levels<kType>(values, count, format.quantizer.type);
  for (std::int64_t i = 0; i < count; ++i) values[i] = rounded<kType>(values[i] * scales[i]);
  if (fold != 1) {
    for (std::int64_t i = 0; i < count; ++i) values[i] /= fold;
  }
}

void load_panel(const Line& line, std::int64_t start, std::int64_t count, const LineFormat& format,
                float* values) {
  upcast(line.from + start * size_of(format.from), format.from, values, count);
  if (line.scales == nullptr) return;
  Panel spread;
  const float* scales = line.scales + start;
  if (const Grouping grouping = format.grouping;
      grouping.tile > 1 || line.first + line.count > grouping.period) {
    const std::int64_t first_group = grouping.group_of(line.first);
    for_each_group(grouping, line.first + start, count,
                   [&](std::int64_t group, std::int64_t from, std::int64_t to) HWY_ATTR {
                     std::fill(spread.data() + from, spread.data() + to, line.scales[group - first_group]);
                   });
    scales = spread.data();
  }
  with_type(format.quantizer.dtype,
            [&](auto type) HWY_ATTR { requantize<type>(values, scales, count, format); });
}

using Floats = hn::CappedTag<float, 16>;
using Vector = hn::Vec<Floats>;

// Returns a * b + sum with one rounding, even where the processor has no FMA instruction.
HWY_INLINE Vector fused(Vector a, Vector b, Vector sum) {
#if HWY_NATIVE_FMA
  return hn::MulAdd(a, b, sum);
#else
  std::array<std::array<float, 16>, 3> lanes;
  hn::StoreU(a, Floats(), lanes[0].data());
  hn::StoreU(b, Floats(), lanes[1].data());
  hn::StoreU(sum, Floats(), lanes[2].data());
  for (std::size_t i = 0; i < hn::Lanes(Floats()); ++i)
    lanes[2][i] = std::fma(lanes[0][i], lanes[1][i], lanes[2][i]);
  return hn::LoadU(Floats(), lanes[2].data());
#endif
}

HWY_INLINE void add_scaled(Vector first, Vector second, float scale, float* values) {
  const Floats d;
  float* next = values + hn::Lanes(d);
  hn::StoreU(hn::Add(hn::LoadU(d, values), hn::Mul(first, hn::Set(d, scale))), d, values);
  hn::StoreU(hn::Add(hn::LoadU(d, next), hn::Mul(second, hn::Set(d, scale))), d, next);
}

// Eight sums at once keep the multipliers busy. A short group repeats its last line, and drops the results.
void add_products(std::span<const Line> group, std::int64_t start, std::int64_t count,
                  std::array<Panel, kLinesAtOnce>& values) {
  const Floats d;
  const auto lanes = static_cast<std::int64_t>(hn::Lanes(d));
  const auto left = [&](std::size_t i) { return group[std::min(i, group.size() - 1)].left; };
  const std::array lefts{left(0), left(1), left(2), left(3)};
  const Line line = group.front();
  for (std::int64_t column = 0; column < count; column += 2 * lanes) {
    Vector a0 = hn::Zero(d), a1 = a0, b0 = a0, b1 = a0, c0 = a0, c1 = a0, d0 = a0, d1 = a0;
    const float* right = line.right + start + column;
    for (std::int64_t k = 0; k < line.rank; ++k, right += line.stride) {
      const Vector first = hn::LoadU(d, right);
      const Vector second = hn::LoadU(d, right + lanes);
      const auto step = [&](const float* factors, Vector& sum0, Vector& sum1) HWY_ATTR {
        const Vector factor = hn::Set(d, factors[k]);
        sum0 = fused(factor, first, sum0);
        sum1 = fused(factor, second, sum1);
      };
      step(lefts[0], a0, a1);
      step(lefts[1], b0, b1);
      step(lefts[2], c0, c1);
      step(lefts[3], d0, d1);
    }
    add_scaled(a0, a1, line.scale, &values[0][column]);
    add_scaled(b0, b1, line.scale, &values[1][column]);
    add_scaled(c0, c1, line.scale, &values[2][column]);
    add_scaled(d0, d1, line.scale, &values[3][column]);
  }
}

}  // namespace

void run_lines(std::span<const Line> lines, const LineFormat& format) {
  alignas(64) std::array<Panel, kLinesAtOnce> values{};
  const std::int64_t size = size_of(format.to);
  while (!lines.empty()) {
    const Line& first = lines.front();
    const auto differs = [&](const Line& line) {
      return line.right != first.right || line.count != first.count;
    };
    const std::span<const Line> alike(lines.begin(), std::ranges::find_if(lines, differs));
    for (std::int64_t start = 0; start < first.count; start += kPanel) {
      const std::int64_t count = std::min(kPanel, first.count - start);
      for (std::size_t done = 0; done < alike.size(); done += kLinesAtOnce) {
        const auto group = alike.subspan(done, std::min(kLinesAtOnce, alike.size() - done));
        for (std::size_t i = 0; i < group.size(); ++i)
          load_panel(group[i], start, count, format, values[i].data());
        if (first.rank > 0) add_products(group, start, count, values);
        for (std::size_t i = 0; i < group.size(); ++i)
          narrow(values[i].data(), format.to, group[i].to + start * size, count);
      }
    }
    lines = lines.subspan(alike.size());
  }
}

// As integers, magnitudes keep their order, and a NaN is the largest.
void run_maxima(const std::byte* HWY_RESTRICT weights, std::int64_t first, std::int64_t count,
                const LineFormat& format, float* HWY_RESTRICT maxima) {
  const Grouping grouping = format.grouping;
  with_type(format.from, [&](auto type) HWY_ATTR {
    const auto size_at = [&](std::int64_t i)
                             HWY_ATTR { return bits_of(load<type>(weights, i)) & ~kFloatSign; };
    if (grouping.tile == 1 && first + count <= grouping.period) {
      for (std::int64_t i = 0; i < count; ++i) maxima[i] = float_of(std::max(bits_of(maxima[i]), size_at(i)));
      return;
    }
    const std::int64_t first_group = grouping.group_of(first);
    for_each_group(grouping, first, count,
                   [&](std::int64_t group, std::int64_t start, std::int64_t stop) HWY_ATTR {
                     std::uint32_t most = bits_of(maxima[group - first_group]);
                     for (std::int64_t i = start; i < stop; ++i) most = std::max(most, size_at(i));
                     maxima[group - first_group] = float_of(most);
                   });
  });
}

void run_scales(std::span<float> maxima, const Quantizer& quantizer) {
  constexpr std::array kBounds{127.5F, 7.5F, 1.0F, 448.0F};
  const float bound = kBounds.at(static_cast<std::size_t>(quantizer.type));
  const float fold = std::abs(quantizer.fold);
  // This is the square root of the smallest normal number.
  const float least = quantizer.dtype == DType::kFloat16 ? 0x1p-7F : 0x1p-63F;
  with_type(quantizer.dtype, [&](auto type) HWY_ATTR {
    for (float& value : maxima) {
      const float scale = rounded<type>(rounded<type>(value * fold) / bound);
      value = std::isnan(value) ? NAN : scale < least ? 1 : scale;
    }
  });
}

}  // namespace tensorferry::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensorferry {

HWY_EXPORT(run_lines);
HWY_EXPORT(run_maxima);
HWY_EXPORT(run_scales);

void merge_lines(std::span<const Line> lines, const LineFormat& format) {
  HWY_DYNAMIC_DISPATCH(run_lines)(lines, format);
}

void raise_maxima(const std::byte* weights, std::int64_t first, std::int64_t count, const LineFormat& format,
                  float* maxima) {
  HWY_DYNAMIC_DISPATCH(run_maxima)(weights, first, count, format, maxima);
}

void scale_maxima(std::span<float> maxima, const Quantizer& quantizer) {
  HWY_DYNAMIC_DISPATCH(run_scales)(maxima, quantizer);
}

}  // namespace tensorferry
#endif
