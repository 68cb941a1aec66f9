#include "kernel/sums.h"

#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "instruction_sets.h"
#include "kernel/float_bits.h"
#include "kernel/values.h"

namespace tensorferry {
namespace {

constexpr std::array kWideFloats{DType::kBfloat16, DType::kFloat16, DType::kFloat32, DType::kFloat64};
constexpr std::array<std::int64_t, 4> kSumCounts{1, 7, 512, 1301};

// Values of one dtype, which start at an odd address.
struct Packed {
  Packed(const std::vector<double>& values, DType dtype) : dtype(dtype), bytes(1) {
    for (const double value : values) {
      const auto single = static_cast<float>(value);
      const std::uint64_t bits = dtype == DType::kBfloat16  ? to_bfloat16(single)
                                 : dtype == DType::kFloat16 ? to_float16(single)
                                 : dtype == DType::kFloat32 ? bits_of(single)
                                                            : std::bit_cast<std::uint64_t>(value);
      const Bytes element = std::as_bytes(std::span(&bits, 1)).first(size_of(dtype));
      bytes.insert(bytes.end(), element.begin(), element.end());
    }
  }

  [[nodiscard]] Bytes all() const { return Bytes(bytes).subspan(1); }
  [[nodiscard]] FloatRun run() const { return {all().data(), dtype}; }
  [[nodiscard]] double operator[](std::int64_t i) const { return value_at(all().data(), dtype, i).first; }

  DType dtype;
  std::vector<std::byte> bytes;
};

std::vector<double> normal_values(std::int64_t count, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<double> values(count);
  for (double& value : values) value = std::normal_distribution<double>()(random);
  return values;
}

TEST(Sums, AMeanIsThatOfFloat64RoundedOnce) {
  on_every_target([] {
    for (const DType result : kWideFloats) {
      for (const std::int64_t count : kSumCounts) {
        std::vector<Packed> inputs;
        std::vector<FloatRun> runs;
        runs.reserve(std::size(kWideFloats));
        for (const DType dtype : kWideFloats)
          runs.push_back(inputs.emplace_back(normal_values(count, runs.size()), dtype).run());
        std::vector<double> wanted(count);
        for (std::int64_t i = 0; i < count; ++i)
          wanted[i] = (inputs[0][i] + inputs[1][i] + inputs[2][i] + inputs[3][i]) / 4;
        Packed found(std::vector<double>(count), result);
        mean_values(runs, count, result, &found.bytes[1]);
        EXPECT_EQ(found.bytes, Packed(wanted, result).bytes);
      }
    }
  });
}

TEST(Sums, InputsOfOneDTypeGiveTheSameMean) {
  for (const DType dtype : kWideFloats) {
    std::vector<double> values = normal_values(1301, 5);
    values[3] = -0.0;
    const Packed a(values, dtype);
    values = normal_values(1301, 6);
    values[3] = -0.0;
    const Packed b(values, dtype);
    for (std::int64_t i = 0; i < std::ssize(values); ++i) values[i] = (a[i] + b[i] + a[i]) / 3;
    on_every_target([&] {
      Packed found(std::vector<double>(values.size()), DType::kFloat64);
      mean_values({{a.run(), b.run(), a.run()}}, std::ssize(values), DType::kFloat64, &found.bytes[1]);
      EXPECT_EQ(found.bytes, Packed(values, DType::kFloat64).bytes);
    });
  }
}

TEST(Sums, AMeanSurvivesCancellationAndOverflowAndKeepsTheSignOfZero) {
  on_every_target([] {
    const Packed a({1024, 3e38, -0.0, NAN}, DType::kBfloat16);
    const Packed b({0x3p-20, 3e38, -0.0, 1}, DType::kBfloat16);
    const Packed c({-1024, 3e38, -0.0, 1}, DType::kBfloat16);
    Packed found({0, 0, 0, 0}, DType::kBfloat16);
    mean_values({{a.run(), b.run(), c.run()}}, 4, DType::kBfloat16, &found.bytes[1]);
    EXPECT_EQ(found[0], 0x1p-20);
    EXPECT_EQ(found[1], a[1]);
    EXPECT_TRUE(std::signbit(found[2]));
    EXPECT_TRUE(std::isnan(found[3]));
  });
}

TEST(Sums, ValuesAreAddedToTheirOwnSums) {
  on_every_target([] {
    for (const DType dtype : kWideFloats) {
      const Packed values(normal_values(77, 1), dtype);
      std::vector<double> sums(77, 2);
      add_values(values.run(), sums);
      for (std::int64_t i = 0; i < 77; ++i) EXPECT_EQ(sums[i], 2 + values[i]);
    }
  });
}

TEST(Sums, MagnitudesAreTheSameOnEveryTarget) {
  for (const DType dtype : kWideFloats) {
    for (const std::int64_t count : kSumCounts) {
      std::vector<double> values = normal_values(count, 2);
      values.insert(values.begin() + count / 2, {0.0, -0.0, NAN, -HUGE_VAL, HUGE_VAL, -NAN, NAN, -96});
      const Packed packed(values, dtype);
      double squares = 0;
      for (std::int64_t i = 0; i < std::ssize(values); ++i)
        squares += std::isfinite(packed[i]) ? packed[i] * packed[i] : 0;
      const double first = measure_values(packed.all(), dtype).squares;
      EXPECT_NEAR(first, squares, 1e-12 * squares);
      on_every_target([&] {
        const Magnitudes found = measure_values(packed.all(), dtype);
        EXPECT_EQ(std::tuple(found.squares, found.largest, found.zeros, found.nan, found.inf),
                  std::tuple(first, 96, 2, 3, 2));
      });
    }
  }
}

TEST(Sums, GapsAreTheSameOnEveryTarget) {
  for (const DType dtype : kWideFloats) {
    for (const std::int64_t count : kSumCounts) {
      const Packed a(normal_values(count, 3), dtype);
      const Packed b(normal_values(count, 4), DType::kBfloat16);
      Gaps wanted;
      for (std::int64_t i = 0; i < count; ++i) {
        const double gap = std::abs(a[i] - b[i]);
        wanted.products += {a[i] * a[i], b[i] * b[i], a[i] * b[i], gap * gap};
        wanted.values += gap > 0.5 + 0.25 * std::abs(b[i]) ? 1 : 0;
        wanted.max_abs = std::max(wanted.max_abs, gap);
        wanted.max_rel = std::max(wanted.max_rel, gap / std::abs(b[i]));
      }
      const auto measure = [&] {
        return measure_gaps(a.run(), b.run(), count, {{0.5, 0.25}}).value_or(Gaps());
      };
      const InnerProducts first = measure().products;
      EXPECT_NEAR(first.relative_l2(), wanted.products.relative_l2(), 1e-12);
      EXPECT_NEAR(first.cosine(), wanted.products.cosine(), 1e-12);
      on_every_target([&] {
        const Gaps found = measure();
        EXPECT_EQ(
            std::tuple(found.values, found.max_abs, found.max_rel, found.products.gap, found.products.ab),
            std::tuple(wanted.values, wanted.max_abs, wanted.max_rel, first.gap, first.ab));
      });
    }
  }
}

TEST(Sums, GapsGoByBitsWithoutAToleranceAndLeaveNanToTheCaller) {
  on_every_target([] {
    const Packed a({0.0, -0.0, 1, -2}, DType::kFloat32);
    const Packed b({-0.0, -0.0, 1, -2}, DType::kFloat32);
    EXPECT_EQ(measure_gaps(a.run(), b.run(), 4, std::nullopt).value_or(Gaps()).values, 1);
    EXPECT_EQ(measure_gaps(a.run(), b.run(), 4, Tolerance()).value_or(Gaps{.values = -1}).values, 0);
    EXPECT_FALSE(measure_gaps(a.run(), Packed({0, 0, 1, NAN}, DType::kFloat32).run(), 4, std::nullopt));
    EXPECT_FALSE(measure_gaps(Packed({0, 0, 1, HUGE_VAL}, DType::kFloat32).run(), b.run(), 4, std::nullopt));
  });
}

}  // namespace
}  // namespace tensorferry
