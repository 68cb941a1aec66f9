// Sums over many values: means of arrays, and statistics. They are taken in float64 and in a fixed order, so
// every instruction set gives the same bits.
#pragma once
#include <optional>
#include <span>

#include "core/source.h"

namespace tensorferry {

// Contiguous floats of 16 bits or more.
struct FloatRun {
  const std::byte* data;
  DType dtype;
};

// Writes the element-wise mean of `count` values of each input as `dtype`, a float of 16 bits or more. A
// 16-bit result is the float32 mean, rounded to nearest even.
void mean_values(std::span<const FloatRun> inputs, std::int64_t count, DType dtype, std::byte* to);

// Adds one value of `values` to each of `sums`.
void add_values(const FloatRun& values, std::span<double> sums);

struct Magnitudes {
  double squares = 0;  // this and `largest` cover the finite values
  double largest = 0;
  std::int64_t zeros = 0;
  std::int64_t nan = 0;
  std::int64_t inf = 0;

  void operator+=(const Magnitudes& other);
};

// Takes elements of any dtype. A complex number counts by its modulus.
[[nodiscard]] Magnitudes measure_values(Bytes elements, DType dtype);

// The inner products of two vectors, a and b.
struct InnerProducts {
  double aa = 0;
  double bb = 0;
  double ab = 0;
  double gap = 0;  // the square of the norm of a - b

  void operator+=(const InnerProducts& other);
  // Returns |a - b| / |b|, which is 0 for equal vectors.
  [[nodiscard]] double relative_l2() const;
  // Returns 1 for equal vectors, and NaN if only one of them is zero.
  [[nodiscard]] double cosine() const;
};

struct Tolerance {
  double absolute = 0;
  double relative = 0;
};

struct Gaps {
  InnerProducts products;
  std::int64_t values = 0;  // those that are past the tolerance or, with none, have other bits
  double max_abs = 0;
  double max_rel = 0;
};

// Compares `count` values of `a` with those of `b`. Returns nullopt if one of them is NaN or Inf.
[[nodiscard]] std::optional<Gaps> measure_gaps(const FloatRun& a, const FloatRun& b, std::int64_t count,
                                               const std::optional<Tolerance>& tolerance);

}  // namespace tensorferry
