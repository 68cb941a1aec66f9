#include "kernel/quantize.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "core/box.h"
#include "instruction_sets.h"
#include "kernel/float_bits.h"
#include "kernel/values.h"

namespace tensorferry {
namespace {

using ByteList = std::vector<std::byte>;

float in_dtype(float value, DType dtype) {
  if (dtype == DType::kFloat32) return value;
  return dtype == DType::kBfloat16 ? from_bfloat16(to_bfloat16(value)) : from_float16(to_float16(value));
}

void push_float(ByteList& bytes, float value, DType dtype) {
  const std::uint32_t bits = dtype == DType::kFloat32    ? bits_of(value)
                             : dtype == DType::kBfloat16 ? to_bfloat16(value)
                                                         : to_float16(value);
  for (int i = 0; i < size_of(dtype); ++i) bytes.push_back(static_cast<std::byte>(bits >> 8 * i));
}

float number_of(int code, DType dtype) {
  const auto bits = static_cast<std::byte>(code);
  return static_cast<float>(value_at(&bits, dtype, 0).first);
}

// Finds the nearest of a small float's magnitudes by trying each. A tie goes to the even code.
int nearest_code(float value, DType dtype) {
  const int largest = dtype == DType::kFloat8E4m3fn ? 126 : 7;
  static const std::array<std::vector<double>, 2> levels = [] {
    std::array<std::vector<double>, 2> all;
    for (int code = 0; code < 127; ++code) all[0].push_back(number_of(code, DType::kFloat8E4m3fn));
    for (int code = 0; code < 8; ++code) all[1].push_back(number_of(code, DType::kFloat4E2m1fn));
    return all;
  }();
  const double* level = levels[largest == 7 ? 1 : 0].data();
  const double size = std::abs(value);
  int code = 0;
  while (code < largest && (2 * size > level[code] + level[code + 1] ||
                            (2 * size == level[code] + level[code + 1] && code % 2 == 1)))
    ++code;
  return code;
}

struct PlainlyQuantized {
  ByteList codes;
  ByteList scales;
  SquareSums sums;
};

// Appends the scale for a block whose largest magnitude is `size`, and returns what divides its values.
float push_scale(CodeKind kind, float size, DType dtype, float global_scale, ByteList& scales) {
  if (kind == CodeKind::kNvFloat4) {
    const int code = nearest_code(global_scale * in_dtype(size / 6, dtype), DType::kFloat8E4m3fn);
    scales.push_back(static_cast<std::byte>(code == 0 ? 0x20 : code));
    return number_of(code == 0 ? 0x20 : code, DType::kFloat8E4m3fn) / global_scale;
  }
  if (kind == CodeKind::kMxFloat4) {
    int exponent = 0;
    if (std::frexp(size, &exponent) >= 0.875F) ++exponent;
    const int biased = size > 0 ? exponent + 124 : dtype == DType::kFloat16 ? 127 : 0;
    scales.push_back(static_cast<std::byte>(biased));
    return std::ldexp(1.0F, biased - 127);
  }
  float scale = in_dtype(size / (kind == CodeKind::kFloat8 ? 448 : 7.5F), dtype);
  if (scale == 0)
    scale = dtype == DType::kBfloat16 ? 0x1p-7F : dtype == DType::kFloat16 ? 0x1p-10F : 0x1p-23F;
  push_float(scales, scale, dtype);
  return scale;
}

// Returns a value's code, and the number that this stands for.
std::pair<int, float> code_and_level(CodeKind kind, float quotient, DType dtype) {
  const float x = kind == CodeKind::kNvFloat4 ? quotient : in_dtype(quotient, dtype);
  if (kind == CodeKind::kInt4) {
    const float level = std::nearbyint(std::clamp(x, -8.0F, 7.0F));
    return {static_cast<int>(level) + 8, level};
  }
  const DType type = kind == CodeKind::kFloat8 ? DType::kFloat8E4m3fn : DType::kFloat4E2m1fn;
  const int sign = kind == CodeKind::kFloat8 ? (std::signbit(x) ? 128 : 0) : (x < 0 ? 8 : 0);
  const int code = nearest_code(x, type) + sign;
  return {code, number_of(code, type)};
}

PlainlyQuantized quantize_plainly(const std::vector<float>& values, const Band& band, const BlockRule& rule,
                                  float global_scale) {
  const Grid blocks{{band.rows, band.columns}, {rule.rows, rule.columns > 0 ? rule.columns : band.columns}};
  const std::int64_t across = blocks.counts()[1];
  const auto block_of = [&](std::int64_t i) {
    return i / band.columns / rule.rows * across + i % band.columns / blocks.cell[1];
  };
  std::vector<float> divisors(blocks.size());
  for (std::int64_t i = 0; i < std::ssize(values); ++i)
    divisors[block_of(i)] = std::max(divisors[block_of(i)], std::abs(values[i]));
  PlainlyQuantized out;
  for (float& size : divisors) size = push_scale(rule.kind, size, band.dtype, global_scale, out.scales);
  out.codes.resize(values.size() * rule.bits() / 8);
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    const auto [code, level] = code_and_level(rule.kind, values[i] / divisors[block_of(i)], band.dtype);
    out.codes[i * rule.bits() / 8] |= static_cast<std::byte>(code << i * rule.bits() % 8);
    out.sums.changes += std::pow(values[i] - double{level} * divisors[block_of(i)], 2);
    out.sums.values += std::pow(values[i], 2);
  }
  return out;
}

// It has a row of zeros, negative zeros, values far below their neighbors, and many ties.
std::vector<float> hard_values(std::int64_t rows, std::int64_t columns, DType dtype) {
  std::mt19937 random(columns);
  std::vector<float> values(rows * columns);
  for (std::int64_t i = columns; i < rows * columns; ++i) {
    float value = std::normal_distribution<float>()(random);
    if (i / columns % 2 == 0) value = std::round(value * 8) / 8;
    if (i % 7 == 3) value = std::ldexp(value, -static_cast<int>(random() % 26));
    values[i] = in_dtype(value, dtype);
  }
  return values;
}

TEST(Quantize, EveryInstructionSetGivesThePlainResultInPlace) {
  using enum CodeKind;
  const std::vector<std::tuple<BlockRule, std::int64_t, std::int64_t>> cases{
      {{kFloat8, 128, 128}, 131, 133}, {{kFloat8, 2, 128}, 3, 2201}, {{kFloat8, 1, 0}, 3, 2101},
      {{kFloat8, 1, 0}, 5, 3},         {{kInt4, 1, 128}, 7, 384},    {{kNvFloat4, 1, 16}, 47, 48},
      {{kMxFloat4, 1, 32}, 25, 96}};
  for (const auto& each : cases) {
    const BlockRule rule = std::get<0>(each);
    for (const DType dtype : {DType::kBfloat16, DType::kFloat16, DType::kFloat32}) {
      const Band shape{nullptr, dtype, std::get<1>(each), std::get<2>(each)};
      SCOPED_TRACE(format_type(dtype, {shape.rows, shape.columns}));
      const std::vector<float> values = hard_values(shape.rows, shape.columns, dtype);
      ByteList stored{std::byte{0}};  // The values are not aligned.
      for (const float value : values) push_float(stored, value, dtype);
      const float global_scale = global_scale_for(3.5F, dtype);
      const PlainlyQuantized wanted = quantize_plainly(values, shape, rule, global_scale);
      on_every_target([&] {
        ByteList buffer = stored;
        ByteList scales(wanted.scales.size());
        const SquareSums sums = quantize_band({&buffer[1], dtype, shape.rows, shape.columns}, rule,
                                              global_scale, &buffer[1], scales.data());
        EXPECT_TRUE(scales == wanted.scales);
        EXPECT_EQ(std::memcmp(&buffer[1], wanted.codes.data(), wanted.codes.size()), 0);
        EXPECT_NEAR(sums.changes, wanted.sums.changes, 1e-3 * wanted.sums.changes);
        EXPECT_NEAR(sums.values, wanted.sums.values, 1e-3 * wanted.sums.values);
      });
    }
  }
}

TEST(Quantize, AGlobalScaleThatOverflowsIsOne) {
  EXPECT_EQ(global_scale_for(2, DType::kBfloat16), 1344);
  EXPECT_EQ(global_scale_for(0, DType::kFloat32), 1);
  EXPECT_EQ(global_scale_for(0.01F, DType::kFloat16), 1);
}

TEST(Quantize, NibblesAreScaledFromAnyOffset) {
  NibblePairs pairs;
  for (int byte = 0; byte < 256; ++byte) pairs[byte] = {byte % 16 - 8.0F, (byte >> 4) - 8.0F};
  std::mt19937 random(0);
  ByteList codes(1300);
  for (std::byte& code : codes) code = static_cast<std::byte>(random());
  std::vector<float> scales(900);
  for (float& scale : scales) scale = std::normal_distribution<float>()(random);
  for (const DType dtype : {DType::kBfloat16, DType::kFloat32}) {
    for (const NibbleRun& run : {NibbleRun{codes.data(), 0, 2304, scales.data(), 16, 0},
                                 NibbleRun{codes.data(), 7, 2501, scales.data(), 3, 1},
                                 NibbleRun{codes.data(), 1, 2100, scales.data(), 1000, 999}}) {
      ByteList wanted;
      for (std::int64_t i = 0; i < run.count; ++i) {
        const float number = pairs[std::to_integer<int>(codes[(run.first + i) / 2])][(run.first + i) % 2];
        push_float(wanted, number * scales[(run.phase + i) / run.group], dtype);
      }
      on_every_target([&] {
        ByteList found(wanted.size());
        scale_nibbles(run, pairs, dtype, found.data());
        EXPECT_TRUE(found == wanted) << run.group;
      });
    }
  }
}

}  // namespace
}  // namespace tensorferry
