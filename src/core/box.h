// Shapes, boxes and regular grids of boxes. Arrays are in C order throughout.
#pragma once
#include <boost/container/small_vector.hpp>
#include <cstdint>
#include <string>

#include "core/dtype.h"

namespace tensorferry {

inline constexpr std::int64_t kKiB = 1024;
inline constexpr std::int64_t kMiB = 1024 * kKiB;
inline constexpr std::int64_t kGiB = 1024 * kMiB;

inline constexpr std::size_t kMaxRank = 32;
inline constexpr std::int64_t kMaxTensorBytes = std::int64_t{1} << 48;

// One number for each axis: sizes, coordinates or strides.
using Shape = boost::container::small_vector<std::int64_t, 5>;

struct Box {
  Shape origin;
  Shape shape;
};

[[nodiscard]] constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }
[[nodiscard]] constexpr std::int64_t round_up(std::int64_t a, std::int64_t b) { return ceil_div(a, b) * b; }

[[nodiscard]] std::int64_t volume(const Shape& shape);
[[nodiscard]] Shape strides_of(const Shape& shape, std::int64_t element_size = 1);
[[nodiscard]] std::int64_t dot(const Shape& a, const Shape& b);
[[nodiscard]] Box whole(const Shape& shape);

// Returns the size in bytes of an array whose shape came from a file. Throws Error past kMaxRank or
// kMaxTensorBytes.
std::int64_t checked_bytes(DType dtype, const Shape& shape);

// These return text such as "[4096, 32]" and "bfloat16[4096, 32]".
[[nodiscard]] std::string format_shape(const Shape& shape);
[[nodiscard]] std::string format_type(DType dtype, const Shape& shape);

// An array cut into cells of one shape, numbered in C order. Cells at the far edges may be cut short.
struct Grid {
  Shape shape;
  Shape cell;

  [[nodiscard]] std::int64_t size() const;
  [[nodiscard]] Shape counts() const;
  [[nodiscard]] Shape position(std::int64_t number) const;
  [[nodiscard]] Box box(std::int64_t number) const;
  [[nodiscard]] std::int64_t number_at(const Shape& point) const;
};

[[nodiscard]] Grid one_cell(const Shape& shape);

// Returns the largest cell of at most `elements` that is contiguous in an array of `shape`.
[[nodiscard]] Shape slab_shape(const Shape& shape, std::int64_t elements);

}  // namespace tensorferry
