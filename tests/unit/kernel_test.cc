// The kernels, on every instruction set that this processor can run.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "instruction_sets.h"
#include "kernel/arithmetic.h"
#include "kernel/checksum.h"
#include "kernel/copy.h"
#include "kernel/values.h"
#include "samples.h"

namespace tensorferry {
namespace {

// A binary floating-point format, worked out with doubles and none of the kernels' bit tricks.
struct Format {
  DType dtype;
  int mantissa_bits;
  int bias;

  [[nodiscard]] double value(std::uint32_t bits) const {
    const std::uint32_t sign = 1U << (8 * size_of(dtype) - 1);
    const auto exponent = static_cast<int>((bits & ~sign) >> mantissa_bits);
    const double fraction = std::ldexp(bits % (1U << mantissa_bits), -mantissa_bits);
    double size = exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias);
    if (exponent == 2 * bias + 1) size = fraction == 0 ? HUGE_VAL : std::nan("");
    return (bits & sign) != 0 ? -size : size;
  }

  [[nodiscard]] double rounded(double number) const {
    if (!std::isfinite(number) || number == 0) return number;
    const int last_place = std::max(std::ilogb(number), 1 - bias) - mantissa_bits;
    const double nearest = std::ldexp(std::nearbyint(std::ldexp(number, -last_place)), last_place);
    return std::abs(nearest) < std::ldexp(2.0, bias) ? nearest : std::copysign(HUGE_VAL, number);
  }
};

constexpr Format kBfloat16{DType::kBfloat16, 7, 127};
constexpr Format kFloat16{DType::kFloat16, 10, 15};
constexpr Format kFloat32{DType::kFloat32, 23, 127};

bool same(double a, double b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

template <class T>
Bytes bytes_of_all(const std::vector<T>& values) {
  return std::as_bytes(std::span(values));
}

// `from` holds `values` as `dtype`.
void expect_cast(Bytes from, DType dtype, const std::vector<double>& values, const Format& format) {
  const std::int64_t size = size_of(format.dtype);
  std::vector<double> wanted;
  Loss lost;
  for (const double value : values) {
    wanted.push_back(format.rounded(value));
    if (!same(value, wanted.back())) lost += {1, std::isinf(wanted.back()) ? 1 : 0};
  }
  std::string judged;
  on_every_target([&] {
    std::string to(values.size() * size, '?');
    const Loss loss = apply_steps(from.data(), dtype, {{Step::Operation::kNone, format.dtype, 0}},
                                  bytes_in(to), std::ssize(values));
    EXPECT_EQ(loss.values, lost.values);
    EXPECT_EQ(loss.overflowed, lost.overflowed);
    if (!judged.empty()) {
      EXPECT_TRUE(to == judged) << "instruction sets disagree";
      return;
    }
    judged = to;
    for (std::size_t i = 0; i < values.size(); ++i) {
      std::uint32_t bits = 0;
      std::memcpy(&bits, &to[i * size], size);
      ASSERT_TRUE(same(format.value(bits), wanted[i])) << values[i] << " became " << format.value(bits);
    }
  });
}

TEST(Cast, EverySixteenBitValueGoesToEveryOtherType) {
  std::vector<std::uint16_t> all(1 << 16);
  std::iota(all.begin(), all.end(), 0);
  for (const Format& from : {kBfloat16, kFloat16}) {
    std::vector<double> values(all.size());
    std::ranges::transform(all, values.begin(), [&](std::uint32_t bits) { return from.value(bits); });
    for (const Format& to : {kBfloat16, kFloat16, kFloat32}) {
      SCOPED_TRACE(testing::Message() << name_of(from.dtype) << " to " << name_of(to.dtype));
      expect_cast(bytes_of_all(all), from.dtype, values, to);
    }
  }
}

// Every value of `format`, every tie between two, and the numbers of type T on each side of the tie.
template <class T>
std::vector<T> around_ties(const Format& format) {
  constexpr T kInfinity = std::numeric_limits<T>::infinity();
  std::vector<T> values{kInfinity, std::numeric_limits<T>::max(), std::numeric_limits<T>::denorm_min(),
                        std::numeric_limits<T>::quiet_NaN(), std::numeric_limits<T>::signaling_NaN()};
  for (std::uint32_t bits = 0; std::isfinite(format.value(bits)); ++bits) {
    const double above = std::min(format.value(bits + 1), std::ldexp(2.0, format.bias));
    const auto tie = static_cast<T>((format.value(bits) + above) / 2);
    values.insert(values.end(), {static_cast<T>(format.value(bits)), tie, std::nextafter(tie, T{0}),
                                 std::nextafter(tie, kInfinity)});
  }
  for (std::size_t i = values.size(); i-- > 0;) values.push_back(-values[i]);
  return values;
}

TEST(Cast, Float32RoundsToNearestEvenAtEveryTie) {
  for (const Format& format : {kBfloat16, kFloat16}) {
    std::vector<float> values = around_ties<float>(format);
    // Cutting off or rounding the low bits of these gives no NaN.
    for (const std::uint32_t nan : {0x7f80'0001U, 0xffff'ffffU}) values.push_back(std::bit_cast<float>(nan));
    expect_cast(bytes_of_all(values), DType::kFloat32, {values.begin(), values.end()}, format);
  }
}

TEST(Cast, Float64IsRoundedOnlyOnce) {
  for (const Format& format : {kBfloat16, kFloat16}) {
    const std::vector<double> values = around_ties<double>(format);
    expect_cast(bytes_of_all(values), DType::kFloat64, values, format);
  }
  const std::vector<double> values{1 + 0x1p-24, 1 + 0x3p-24, 1 + 0x1p-24 + 0x1p-52, 0x1p-150, 0x3p-150, 1e39};
  expect_cast(bytes_of_all(values), DType::kFloat64, values, kFloat32);
}

TEST(Steps, LossCountsWhatUndoingDoesNotGiveBack) {
  using enum Step::Operation;
  const std::vector<float> from{1, 0x1p-30F, 0x1p127F, -0x1p-149F, HUGE_VALF, std::nanf("")};
  const auto expect = [&](const Steps& steps, const std::vector<float>& wanted, Loss lost) {
    std::vector<float> to(from.size());
    const Loss loss = apply_steps(bytes_of_all(from).data(), DType::kFloat32, steps,
                                  reinterpret_cast<std::byte*>(to.data()), std::ssize(from));
    EXPECT_TRUE(std::ranges::equal(std::span(to).first(4), wanted) && std::isinf(to[4]) && std::isnan(to[5]));
    EXPECT_EQ(std::pair(loss.values, loss.overflowed), std::pair(lost.values, lost.overflowed));
  };
  on_every_target([&] {
    expect({{kMultiply, DType::kFloat32, 2}}, {2, 0x1p-29F, HUGE_VALF, -0x1p-148F}, {1, 1});
    expect({{kDivide, DType::kFloat32, 4}}, {0.25, 0x1p-32F, 0x1p125F, 0}, {1, 0});
    expect({{kAdd, DType::kFloat32, 1}}, {2, 1, 0x1p127F, 1}, {2, 0});
    expect({{kNone, DType::kFloat16, 0}, {kMultiply, DType::kFloat32, 3}}, {3, 0, HUGE_VALF, 0}, {3, 1});
  });
}

TEST(Steps, EveryFloat8CodeIsScaled) {
  std::vector<std::uint8_t> codes(256);
  std::iota(codes.begin(), codes.end(), 0);
  on_every_target([&] {
    for (const float scale : {1.0F, 0.0123F, -0x1p-128F, 0x1p125F}) {
      std::vector<std::uint16_t> to(codes.size());
      scale_float8(bytes_of_all(codes).data(), scale, DType::kBfloat16,
                   reinterpret_cast<std::byte*>(to.data()), 256);
      for (const std::uint8_t code : codes) {
        const double product = value_at(bytes_of_all(codes).data(), DType::kFloat8E4m3fn, code).first * scale;
        ASSERT_TRUE(same(kBfloat16.value(to[code]), kBfloat16.rounded(kFloat32.rounded(product)))) << +code;
      }
    }
  });
}

// The strides of an array whose axes lie in a random order, some with gaps between their rows.
std::int64_t lay_out(Strides& loops, std::int64_t Stride::*side, std::int64_t size, Random& random) {
  std::shuffle(loops.begin(), loops.end(), random.engine);
  std::int64_t span = size;
  for (Stride& loop : loops) {
    if (random.one_in(6)) span += random.between(1, 9);
    loop.*side = span;
    span *= loop.count;
  }
  return span;
}

void copy_naively(const char* from, char* to, std::int64_t size, const Stride* loop, const Stride* end) {
  if (loop == end) std::memcpy(to, from, size);
  for (std::int64_t i = 0; loop != end && i < loop->count; ++i)
    copy_naively(from + i * loop->from, to + i * loop->to, size, loop + 1, end);
}

TEST(StridedCopy, MovesEachElementAndTouchesNothingElse) {
  Random random(1);
  for (int turn = 0; turn < 1500 && !HasFailure(); ++turn) {
    SCOPED_TRACE(turn);
    const std::int64_t size = random.pick({1, 2, 4, 8, 16});
    Strides loops(random.pick({0, 1, 2, 2, 2, 3, 3, 4, 5}));
    const std::int64_t most = std::array{1, 300, turn % 8 == 0 ? 300 : 70, 24, 9, 5}.at(loops.size());
    for (Stride& loop : loops) loop.count = random.between(1, most);
    // One byte in front makes both sides unaligned.
    const std::string from = random.bytes(1 + lay_out(loops, &Stride::from, size, random));
    const std::string before = random.bytes(1 + lay_out(loops, &Stride::to, size, random));
    std::string wanted = before;
    copy_naively(&from[1], &wanted[1], size, loops.data(), loops.data() + loops.size());
    on_every_target([&] {
      std::string to = before;
      strided_copy(bytes_of(from).data() + 1, bytes_in(to) + 1, size, loops);
      EXPECT_TRUE(to == wanted);
    });
  }
}

// Whole cache lines that lie far apart are written around the cache.
TEST(StridedCopy, TransposesIntoAlignedRowsThatSpanMegabytes) {
  constexpr std::int64_t kLine = 64;
  constexpr std::int64_t kColumns = 133;
  constexpr std::int64_t kStride = 8 * kKiB;
  Random random(2);
  for (const std::int64_t size : {1, 2, 4, 8}) {
    for (const std::int64_t lines : {1, 3, 17}) {
      const std::int64_t rows = lines * kLine / size;
      const Strides loops{{kColumns, size, kStride}, {rows, kColumns * size, size}};
      const std::string from = random.bytes(rows * kColumns * size);
      std::string wanted(kColumns * kStride, '?');
      copy_naively(from.data(), wanted.data(), size, loops.data(), loops.data() + loops.size());
      on_every_target([&] {
        std::string to(wanted.size() + kLine, '?');
        const std::size_t start = -reinterpret_cast<std::uintptr_t>(to.data()) % kLine;
        strided_copy(bytes_of(from).data(), bytes_in(to) + start, size, loops);
        EXPECT_TRUE(to.substr(start, wanted.size()) == wanted) << size << " bytes, " << rows << " rows";
      });
    }
  }
}

TEST(Checksum, IsCrc32cAndMayBeContinued) {
  EXPECT_EQ(crc32c(bytes_of("123456789")), 0xe3069283);
  EXPECT_EQ(crc32c(bytes_of("6789"), crc32c(bytes_of("12345"))), 0xe3069283);
}

}  // namespace
}  // namespace tensorferry
