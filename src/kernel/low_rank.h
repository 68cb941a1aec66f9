// Adds a product of two thin matrices to weights, which may first be quantized and dequantized again as qwix
// does it. All work is in float32 and in a fixed order, so every instruction set gives the same bits.
#pragma once
#include <cstddef>
#include <span>

#include "core/dtype.h"

namespace tensorferry {

enum class QuantType : std::uint8_t { kInt8, kInt4, kNf4, kFloat8 };

struct Quantizer {
  QuantType type;
  DType dtype;     // the dtype of the kernel and its scales; each intermediate result is rounded to it
  float fold = 1;  // the kernel is the weight times this
};

// Says which indices of an axis share a scale: runs of `tile`, which are counted anew after each `period`.
struct Grouping {
  std::int64_t tile = 1;
  std::int64_t period = 1;

  [[nodiscard]] std::int64_t group_of(std::int64_t index) const { return index % period / tile; }
};

// Consecutive weights of one row of a matrix.
struct Line {
  const std::byte* from;
  std::byte* to;       // may be `from`, if the dtype stays
  std::int64_t first;  // its index on the last axis
  std::int64_t count;
  const float* left;    // `rank` values
  const float* right;   // `rank` rows, each with a value for every weight
  std::int64_t rank;    // 0 if the weights only change their dtype
  std::int64_t stride;  // the distance from one row of `right` to the next
  float scale;          // the factor on the product
  const float* scales;  // one for each group, starting at the group of `first`; null to quantize nothing
};

// This many floats past a line's end may be read from each row of `right`.
inline constexpr std::int64_t kRightSlack = 32;

struct LineFormat {
  DType from;  // bfloat16, float16 or float32, as is `to`
  DType to;
  Quantizer quantizer;
  Grouping grouping;  // the grouping of the last axis
};

// Computes weight + (left @ right) * scale, rounded to nearest even. Adjacent lines that share `right` are
// faster.
void merge_lines(std::span<const Line> lines, const LineFormat& format);

// Raises the maximum of each group to the magnitudes of its weights. `maxima` starts at the group of `first`.
void raise_maxima(const std::byte* weights, std::int64_t first, std::int64_t count, const LineFormat& format,
                  float* maxima);

// Turns each maximum into its group's scale.
void scale_maxima(std::span<float> maxima, const Quantizer& quantizer);

}  // namespace tensorferry
