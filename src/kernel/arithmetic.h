// Element-wise work on contiguous values, dispatched at run time to the best instruction set.
#pragma once
#include <cstddef>
#include <cstdint>

#include "core/box.h"

namespace tensorferry {

// One float32 operation, then rounding to nearest even in `result`.
struct Step {
  enum class Operation : std::uint8_t { kNone, kMultiply, kDivide, kAdd };

  Operation operation;
  DType result;
  float constant;
};
using Steps = boost::container::small_vector<Step, 2>;

// Counts the values that undoing the steps does not recover.
struct Loss {
  std::int64_t values = 0;
  std::int64_t overflowed = 0;

  void operator+=(const Loss& other) {
    values += other.values;
    overflowed += other.overflowed;
  }
};

// Applies `steps` to `count` floats of `dtype` (16 bits or more) at `from`, and writes them to `to` in the
// last step's dtype.
Loss apply_steps(const std::byte* from, DType dtype, const Steps& steps, std::byte* to, std::int64_t count);

// Writes float32(code) * scale for each float8_e4m3fn code, as `dtype`: bfloat16 or float32.
void scale_float8(const std::byte* codes, float scale, DType dtype, std::byte* to, std::int64_t count);

// Returns the largest bit pattern, without its sign, of `count` floats of `size` bytes: 1, 2 or 4.
[[nodiscard]] std::int32_t largest_magnitude(const std::byte* elements, std::int64_t size,
                                             std::int64_t count);

// Returns the sum of a hash of each 16-bit element times an odd hash of its position, which counts from
// `first`. A zero adds nothing. python/tensorferry/_fingerprint.py computes the same on devices.
[[nodiscard]] std::uint32_t sum_by_position(const std::byte* elements, std::int64_t first,
                                            std::int64_t count);

}  // namespace tensorferry
