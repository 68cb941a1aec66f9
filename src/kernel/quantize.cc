#include "kernel/quantize.h"

#include <algorithm>
#include <limits>
#include <vector>

#include "core/box.h"
#include "kernel/float_bits.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernel/quantize.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernel/floats-inl.h"

// The work goes tile by tile, through arrays that stay in the first cache. The loop over every value is
// written in vectors, and the compiler vectorizes the plain ones.
HWY_BEFORE_NAMESPACE();
namespace tensorferry::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

constexpr std::int64_t kTileValues = 2048;
constexpr std::int64_t kLeastGroup = 16;

using FloatLanes = hn::CappedTag<float, kLeastGroup>;
using FloatVector = hn::Vec<FloatLanes>;

struct QuantizedTile {
  alignas(64) std::array<float, kTileValues> values;
  alignas(64) std::array<std::uint8_t, kTileValues> codes;
};

// What the values' dtype does to a quotient, since PyTorch divides in that dtype.
struct Quotients {
  explicit Quotients(DType dtype)
      : dropped(dtype == DType::kBfloat16  ? 0x1p16F
                : dtype == DType::kFloat16 ? 0x1p13F
                                           : 0),
        underflow(dtype == DType::kBfloat16  ? 0x1p-134F
                  : dtype == DType::kFloat16 ? 0x1p-25F
                                             : 0) {}

  float dropped;    // 2 to the power of the bits that it has fewer than float32, or 0 if there are none
  float underflow;  // the largest magnitude that it rounds to zero
};

HWY_INLINE FloatVector power_below(FloatVector size) {
  return hn::And(size, hn::Set(FloatLanes(), std::numeric_limits<float>::infinity()));
}

// A sum with a large power of two keeps only the leading bits of `size`, and rounds them to nearest even.
HWY_INLINE FloatVector round_beside(FloatVector size, FloatVector large) {
  return hn::Sub(hn::Add(size, large), large);
}

// Encodes `count` values of the tile, of which each `group` has the next divisor. Both are multiples of 16.
template <CodeKind kKind>
void encode_tile(QuantizedTile& tile, std::int64_t count, const float* divisors, std::int64_t group,
                 const Quotients& quotients, SquareSums& sums) {
  constexpr bool kIsFloat8 = kKind == CodeKind::kFloat8;
  constexpr float kLargest = kIsFloat8 ? 448 : kKind == CodeKind::kInt4 ? 8 : 6;
  constexpr float kLeastNormal = kIsFloat8 ? 0x1p-6F : 1;
  constexpr int kDroppedBits = kIsFloat8 ? 20 : 22;
  const FloatLanes d;
  const hn::RebindToSigned<FloatLanes> di;
  const hn::RebindToUnsigned<FloatLanes> du;
  const hn::Rebind<std::uint8_t, FloatLanes> d8;
  const auto dropped = hn::Set(d, quotients.dropped);
  const auto least_negative = hn::Set(d, kKind == CodeKind::kMxFloat4 ? -quotients.underflow : 0);
  auto changes = hn::Zero(d);
  auto squares = hn::Zero(d);
  for (std::int64_t first = 0; first < count; first += group) {
    const auto divisor = hn::Set(d, *divisors++);
    const std::int64_t end = std::min(first + group, count);
    for (std::int64_t i = first; i < end; i += hn::Lanes(d)) {
      const auto value = hn::Load(d, &tile.values[i]);
      const auto quotient = hn::Div(value, divisor);
      // Compared as integers, NaN is the largest on every processor.
      auto size =
          hn::BitCast(d, hn::Min(hn::BitCast(di, hn::Abs(quotient)), hn::BitCast(di, hn::Set(d, kLargest))));
      if constexpr (kIsFloat8 || kKind == CodeKind::kInt4)
        size = round_beside(size, hn::Mul(power_below(size), dropped));
      auto code = hn::Zero(di);
      auto level = hn::Zero(d);
      if constexpr (kKind == CodeKind::kInt4) {
        level = hn::Min(hn::CopySignToAbs(round_beside(size, hn::Set(d, 0x1p23F)), value), hn::Set(d, 7));
        code = hn::BitCast(di, hn::Add(level, hn::Set(d, 0x1p23F + 8)));
      } else {
        const auto power = hn::Max(power_below(size), hn::Set(d, kLeastNormal));
        const auto large = hn::Mul(power, hn::Set(d, 1 << kDroppedBits));
        const auto sum = hn::Add(size, large);
        level = hn::CopySignToAbs(hn::Sub(sum, large), value);
        // The low bits of the sum count steps, and only the low byte of the code is kept.
        const auto exponent = hn::Sub(hn::BitCast(di, power), hn::BitCast(di, hn::Set(d, kLeastNormal)));
        code = hn::Add(hn::BitCast(di, sum), hn::ShiftRight<kDroppedBits>(exponent));
        const auto sign = kIsFloat8 ? hn::ShiftRight<24>(hn::BitCast(di, value))
                                    : hn::BitCast(di, hn::VecFromMask(d, hn::Lt(quotient, least_negative)));
        code = hn::OrAnd(code, sign, hn::Set(di, kIsFloat8 ? 0x80 : 8));
      }
      hn::StoreU(hn::TruncateTo(d8, hn::BitCast(du, code)), d8, &tile.codes[i]);
      const auto change = hn::NegMulAdd(level, divisor, value);
      changes = hn::MulAdd(change, change, changes);
      squares = hn::MulAdd(value, value, squares);
    }
  }
  sums.changes += hn::GetLane(hn::SumOfLanes(d, changes));
  sums.values += hn::GetLane(hn::SumOfLanes(d, squares));
}

// Turns each largest magnitude into the scale that makes it `limit`, in `dtype`, and stores those.
void choose_plain_scales(Floats sizes, float limit, DType dtype, std::byte* scales) {
  const float epsilon = dtype == DType::kBfloat16 ? 0x1p-7F : dtype == DType::kFloat16 ? 0x1p-10F : 0x1p-23F;
  for (float& size : sizes) size /= limit;
  round_to(dtype, sizes);
  for (float& size : sizes) size = size == 0 ? epsilon : size;
  narrow(sizes, dtype, scales);
}

void choose_float8_scales(Floats sizes, float global_scale, DType dtype, std::byte* HWY_RESTRICT scales) {
  for (float& size : sizes) size /= 6;
  round_to(dtype, sizes);
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    const std::uint32_t rounded = to_float8_e4m3fn(std::min(sizes[i] * global_scale, 448.0F));
    const std::uint32_t positive = rounded == 0 ? to_float8_e4m3fn(0.125F) : rounded;
    const std::uint32_t code = bits_of(sizes[i]) >= kFloatInfinity ? 0x7f : positive;
    scales[i] = static_cast<std::byte>(code);
    sizes[i] = from_float8_e4m3fn(code) / global_scale;
  }
}

void choose_power_scales(Floats sizes, DType dtype, std::byte* HWY_RESTRICT scales) {
  // llm-compressor rounds the bits of the values' own dtype, so float16's subnormals go to 2^-14 or to zero.
  // It cannot hold the scale of zero in float16, and takes 1.
  const bool is_half = dtype == DType::kFloat16;
  const std::uint32_t least_size = is_half ? bits_of(0x1.8p-15F) : 0;
  const std::uint32_t least_exponent = is_half ? 113 : 2;
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    const std::uint32_t bits = bits_of(sizes[i]);
    const std::uint32_t finite =
        bits < least_size ? 127 : std::max((bits + (1U << 21)) >> 23, least_exponent) - 2;
    const std::uint32_t exponent = bits >= kFloatInfinity ? 255 : finite;
    scales[i] = static_cast<std::byte>(exponent);
    // Any divisor will do for NaN and Inf, which become the largest code.
    sizes[i] = float_of(exponent == 0 ? 1U << 22 : std::min(exponent, 254U) << 23);
  }
}

// Magnitudes are ordered as their bits are, with NaN above all.
void keep_larger_of_pairs(const float* HWY_RESTRICT from, std::int64_t pairs, float* HWY_RESTRICT to) {
  for (std::int64_t i = 0; i < pairs; ++i)
    to[i] = float_of(std::max(bits_of(from[2 * i]) & ~kFloatSign, bits_of(from[2 * i + 1]) & ~kFloatSign));
}

void pack_nibbles(const std::uint8_t* HWY_RESTRICT codes, std::int64_t pairs, std::byte* HWY_RESTRICT to) {
  for (std::int64_t i = 0; i < pairs; ++i) {
    const auto both = load<std::uint16_t>(reinterpret_cast<const std::byte*>(codes), i);
    to[i] = static_cast<std::byte>(both | both >> 4);
  }
}

// The groups divide the rows, so the band is one long row.
template <CodeKind kKind>
SquareSums quantize_groups(const Band& band, std::int64_t group, float global_scale, std::byte* codes,
                           std::byte* scales) {
  const Quotients quotients(band.dtype);
  const std::int64_t size = size_of(band.dtype);
  const std::int64_t total = band.rows * band.columns;
  QuantizedTile tile;
  alignas(64) std::array<float, kTileValues> halvings;
  SquareSums sums;
  for (std::int64_t done = 0; done < total; done += kTileValues) {
    const std::int64_t count = std::min(kTileValues, total - done);
    upcast(band.values + done * size, band.dtype, false, Floats(tile.values).first(count));
    Floats sizes = Floats(tile.values).first(count);
    float* next = halvings.data();
    for (std::int64_t span = 1; span < group; span *= 2, next += sizes.size()) {
      keep_larger_of_pairs(sizes.data(), std::ssize(sizes) / 2, next);
      sizes = Floats(next, sizes.size() / 2);
    }
    if constexpr (kKind == CodeKind::kInt4) {
      choose_plain_scales(sizes, 7.5F, band.dtype, scales + done / group * size);
    } else if constexpr (kKind == CodeKind::kNvFloat4) {
      choose_float8_scales(sizes, global_scale, band.dtype, scales + done / group);
    } else {
      choose_power_scales(sizes, band.dtype, scales + done / group);
    }
    encode_tile<kKind>(tile, count, sizes.data(), group, quotients, sums);
    pack_nibbles(tile.codes.data(), count / 2, codes + done / 2);
  }
  return sums;
}

// Finds the largest magnitude of each block in one row of blocks. `Bits` is a signed integer of the values'
// size. It reads the rows in their order, and keeps the largest of each column in `scratch`.
template <class Bits>
void find_block_sizes(const Band& rows, std::int64_t width, Bits* HWY_RESTRICT scratch, Floats sizes) {
  constexpr Bits kMask = std::numeric_limits<Bits>::max();
  const std::int64_t columns = rows.columns;
  std::fill_n(scratch, columns, 0);
  for (std::int64_t row = 0; row < rows.rows; ++row) {
    const std::byte* HWY_RESTRICT line = rows.values + row * columns * std::int64_t{sizeof(Bits)};
    for (std::int64_t i = 0; i < columns; ++i)
      scratch[i] = std::max(scratch[i], static_cast<Bits>(load<Bits>(line, i) & kMask));
  }
  for (std::int64_t block = 0; block < std::ssize(sizes); ++block) {
    const std::int64_t end = std::min((block + 1) * width, columns);
    Bits largest = 0;
    for (std::int64_t i = block * width; i < end; ++i) largest = std::max(largest, scratch[i]);
    sizes[block] = rows.dtype == DType::kBfloat16  ? from_bfloat16(largest)
                   : rows.dtype == DType::kFloat16 ? from_float16(largest)
                                                   : float_of(largest);
  }
}

template <class Bits>
SquareSums quantize_blocks(const Band& band, const BlockRule& rule, std::byte* codes, std::byte* scales) {
  constexpr std::int64_t kSize = sizeof(Bits);
  const Quotients quotients(band.dtype);
  const std::int64_t width = rule.columns > 0 ? rule.columns : band.columns;
  std::vector<float> divisors(ceil_div(band.columns, width));
  std::vector<Bits> scratch(band.columns);
  QuantizedTile tile;
  SquareSums sums;
  for (std::int64_t row = 0; row < band.rows; ++row) {
    const std::byte* line = band.values + row * band.columns * kSize;
    if (row % rule.rows == 0) {
      const Band rows{line, band.dtype, std::min(rule.rows, band.rows - row), band.columns};
      find_block_sizes(rows, width, scratch.data(), divisors);
      choose_plain_scales(divisors, 448, band.dtype, scales + row / rule.rows * std::ssize(divisors) * kSize);
    }
    for (std::int64_t column = 0; column < band.columns; column += kTileValues) {
      const std::int64_t count = std::min(kTileValues, band.columns - column);
      const std::int64_t padded = round_up(count, kLeastGroup);
      upcast(line + column * kSize, band.dtype, false, Floats(tile.values).first(count));
      std::fill(tile.values.begin() + count, tile.values.begin() + padded, 0.0F);
      encode_tile<CodeKind::kFloat8>(tile, padded, &divisors[column / width],
                                     rule.columns > 0 ? width : kTileValues, quotients, sums);
      std::memcpy(codes + row * band.columns + column, tile.codes.data(), count);
    }
  }
  return sums;
}

SquareSums run_quantize(const Band& band, const BlockRule& rule, float global_scale, std::byte* codes,
                        std::byte* scales) {
  using enum CodeKind;
  if (rule.kind == kInt4) return quantize_groups<kInt4>(band, rule.columns, global_scale, codes, scales);
  if (rule.kind == kNvFloat4)
    return quantize_groups<kNvFloat4>(band, rule.columns, global_scale, codes, scales);
  if (rule.kind == kMxFloat4)
    return quantize_groups<kMxFloat4>(band, rule.columns, global_scale, codes, scales);
  return band.dtype == DType::kFloat32 ? quantize_blocks<std::int32_t>(band, rule, codes, scales)
                                       : quantize_blocks<std::int16_t>(band, rule, codes, scales);
}

void run_nibbles(const NibbleRun& run, const NibblePairs& pairs, DType dtype, std::byte* to) {
  const FloatLanes d;
  const auto lanes = static_cast<std::int64_t>(hn::Lanes(d));
  alignas(64) std::array<float, kTileValues + 2> numbers;
  const float* scale = run.scales;
  std::int64_t left = run.group - run.phase;  // the codes that `scale` still covers
  for (std::int64_t done = 0; done < run.count; done += kTileValues) {
    const std::int64_t count = std::min(kTileValues, run.count - done);
    const std::byte* bytes = run.codes + (run.first + done) / 2;
    const std::int64_t skipped = (run.first + done) % 2;
    for (std::int64_t i = 0, end = ceil_div(skipped + count, 2); i < end; ++i)
      std::memcpy(&numbers[2 * i], &pairs[std::to_integer<int>(bytes[i])], sizeof pairs[0]);
    const Floats values = Floats(numbers).subspan(skipped, count);
    for (std::int64_t i = 0; i < count;) {
      const std::int64_t end = std::min(i + left, count);
      const float factor = *scale;
      left -= end - i;
      for (; i + lanes <= end; i += lanes)
        hn::StoreU(hn::Mul(hn::LoadU(d, &values[i]), hn::Set(d, factor)), d, &values[i]);
      for (; i < end; ++i) values[i] *= factor;
      if (left > 0) continue;
      left = run.group;
      ++scale;
    }
    round_to(dtype, values);
    narrow(values, dtype, to + done * size_of(dtype));
  }
}

}  // namespace tensorferry::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensorferry {

HWY_EXPORT(run_quantize);
HWY_EXPORT(run_nibbles);

SquareSums quantize_band(const Band& band, const BlockRule& rule, float global_scale, std::byte* codes,
                         std::byte* scales) {
  return HWY_DYNAMIC_DISPATCH(run_quantize)(band, rule, global_scale, codes, scales);
}

float global_scale_for(float largest, DType dtype) {
  const auto rounded = [&](float value) {
    if (dtype == DType::kFloat32) return value;
    return dtype == DType::kBfloat16 ? from_bfloat16(to_bfloat16(value)) : from_float16(to_float16(value));
  };
  // PyTorch divides a number by a tensor by way of the reciprocal.
  const float least_normal = dtype == DType::kFloat16 ? 0x1p-14F : 0x1p-126F;
  const float scale = rounded(rounded(1 / std::max(largest, least_normal)) * (448 * 6));
  return std::isfinite(scale) && scale > 0 ? scale : 1;
}

void scale_nibbles(const NibbleRun& run, const NibblePairs& pairs, DType dtype, std::byte* to) {
  HWY_DYNAMIC_DISPATCH(run_nibbles)(run, pairs, dtype, to);
}

}  // namespace tensorferry
#endif
