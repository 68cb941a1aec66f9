// The numbers that stored elements stand for, in every dtype.
#pragma once
#include "core/source.h"

namespace tensorferry {

// Clears the unused high bits of elements narrower than a byte, which writers fill as they like.
void clear_unused_bits(MutableBytes elements, DType dtype);

// Returns the real and imaginary part of element `i`.
[[nodiscard]] std::pair<double, double> value_at(const std::byte* elements, DType dtype, std::int64_t i);

struct Specials {
  std::int64_t nan = 0;
  std::int64_t inf = 0;
};
[[nodiscard]] Specials count_specials(Bytes elements, DType dtype);

}  // namespace tensorferry
