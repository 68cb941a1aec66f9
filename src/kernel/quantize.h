// Quantizes matrices with llm-compressor's arithmetic, and dequantizes 4-bit codes.
#pragma once
#include <array>
#include <cstddef>
#include <cstdint>

#include "core/dtype.h"

namespace tensorferry {

// Says how values become codes, and what their scales are. Two codes of 4 bits share a byte, the low one
// first.
enum class CodeKind : std::uint8_t {
  kFloat8,    // float8_e4m3fn, with scales in the values' dtype
  kInt4,      // an integer plus 8, with scales in the values' dtype
  kNvFloat4,  // float4_e2m1fn, with scales in float8_e4m3fn that a global scale divides
  kMxFloat4,  // float4_e2m1fn, with scales that are biased exponents of one byte
};

// Whole rows of a matrix, which start where a block does.
struct Band {
  const std::byte* values;
  DType dtype;  // bfloat16, float16 or float32
  std::int64_t rows;
  std::int64_t columns;
};

// One scale covers a block. For codes of 4 bits a block is 16, 32, 64 or 128 values of one row, and must
// divide it. For those of 8 it is whole rows or 128 columns wide, and may be cut short at the edges.
struct BlockRule {
  CodeKind kind;
  std::int64_t rows;
  std::int64_t columns;  // 0 stands for all

  [[nodiscard]] int bits() const { return kind == CodeKind::kFloat8 ? 8 : 4; }
};

struct SquareSums {
  double changes = 0;  // of the differences between the values and what their codes stand for
  double values = 0;
};

// Writes the codes and the scales of `band`, each in C order. `codes` may overlap the values if it does not
// start after them. Only kNvFloat4 uses `global_scale`. A block that holds NaN or Inf reads back with some
// too.
SquareSums quantize_band(const Band& band, const BlockRule& rule, float global_scale, std::byte* codes,
                         std::byte* scales);

// Returns the global scale of kNvFloat4 for matrices of `dtype` whose largest magnitude is `largest`.
[[nodiscard]] float global_scale_for(float largest, DType dtype);

// For each byte, the two numbers that its codes stand for.
using NibblePairs = std::array<std::array<float, 2>, 256>;

// A run of 4-bit codes, in which each `group` of consecutive ones has the next scale.
struct NibbleRun {
  const std::byte* codes;
  std::int64_t first;  // the run starts this many codes after `codes`
  std::int64_t count;
  const float* scales;
  std::int64_t group;
  std::int64_t phase;  // how many codes of the first group come before the run
};

// Writes each code's number times its scale as `dtype`: bfloat16 or float32.
void scale_nibbles(const NibbleRun& run, const NibblePairs& pairs, DType dtype, std::byte* to);

}  // namespace tensorferry
