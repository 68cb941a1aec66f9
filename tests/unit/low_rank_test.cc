#include "kernel/low_rank.h"

#include <gtest/gtest.h>

#include <cmath>
#include <optional>
#include <random>
#include <vector>

#include "instruction_sets.h"

namespace tensorferry {
namespace {

// Neither is a multiple of what the kernel takes at once.
constexpr std::int64_t kRows = 6;
constexpr std::int64_t kColumns = 300;
constexpr std::int64_t kRank = 5;
constexpr std::int64_t kStride = kColumns + kRightSlack;
constexpr Grouping kTiles{20, kColumns};

std::vector<float> random_floats(std::int64_t count) {
  std::mt19937 generator(count);
  std::vector<float> values(count);
  for (float& value : values) value = std::normal_distribution<float>()(generator);
  return values;
}

std::vector<float> merged(std::optional<Quantizer> quantizer) {
  std::vector<float> weights = random_floats(kRows * kColumns);
  const std::vector<float> left = random_floats(kRows * kRank);
  const std::vector<float> right = random_floats(kRank * kStride);
  const LineFormat format{DType::kFloat32, DType::kFloat32, quantizer.value_or(Quantizer{}), kTiles};
  std::vector<float> scales(kRows * kColumns / kTiles.tile);
  std::vector<Line> lines;
  for (std::int64_t row = 0; row < kRows; ++row) {
    auto* data = reinterpret_cast<std::byte*>(&weights[row * kColumns]);
    float* own = quantizer ? &scales[row * kColumns / kTiles.tile] : nullptr;
    if (quantizer) raise_maxima(data, 0, kColumns, format, own);
    lines.push_back({data, data, 0, kColumns, &left[row * kRank], right.data(), kRank, kStride, 0.3F, own});
  }
  if (quantizer) scale_maxima(scales, *quantizer);
  merge_lines(lines, format);
  return weights;
}

TEST(LowRank, SumsInOneOrder) {
  std::vector<float> wanted = random_floats(kRows * kColumns);
  const std::vector<float> left = random_floats(kRows * kRank);
  const std::vector<float> right = random_floats(kRank * kStride);
  for (std::int64_t i = 0; i < kRows * kColumns; ++i) {
    float sum = 0;
    for (std::int64_t k = 0; k < kRank; ++k)
      sum = std::fma(left[i / kColumns * kRank + k], right[k * kStride + i % kColumns], sum);
    wanted[i] += sum * 0.3F;
  }
  on_every_target([&] { EXPECT_EQ(merged(std::nullopt), wanted); });
}

TEST(LowRank, GivesTheSameBitsOnEveryInstructionSet) {
  for (const QuantType type : {QuantType::kInt8, QuantType::kInt4, QuantType::kNf4, QuantType::kFloat8}) {
    for (const DType dtype : {DType::kBfloat16, DType::kFloat16, DType::kFloat32}) {
      const Quantizer quantizer{type, dtype, 0.7F};
      const std::vector<float> best = merged(quantizer);
      on_every_target([&] { EXPECT_EQ(merged(quantizer), best); });
    }
  }
}

}  // namespace
}  // namespace tensorferry
