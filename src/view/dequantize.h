// Dequantizes a stored array of codes as it is read. The result keeps that array's chunks, so the planner
// streams it as it would the codes themselves. The scales are read outside the plan.
#pragma once
#include "core/tensor.h"

namespace tensorferry {

struct BlockCodes {
  // Codes of 4 bits fill the elements of any integer dtype along the last axis, from the low bits up.
  enum class Kind : std::uint8_t {
    kFloat8,             // float8_e4m3fn
    kInt4,               // an integer plus 8
    kFloat4,             // float4_e2m1fn
    kFloat4WithOneZero,  // the same, except that the code of -0 stands for +0
  };

  Kind kind = Kind::kFloat8;
  Tensor codes;  // a stored array, and no view of one
  // One scale for each block, including the partial blocks at the edges. They are floats of 16 bits or more,
  // float8_e4m3fn, or biased exponents as float8_e8m0fnu or uint8.
  Tensor scales;
  Shape block;    // the values that one scale covers along each axis
  Tensor global;  // if set, one float that multiplies or divides each scale first
  bool global_divides = false;
};

// Returns each code times its scale, computed in float32 and rounded to `dtype`, which is bfloat16 or
// float32. Bad dtypes or shapes throw Error.
[[nodiscard]] Tensor dequantize(BlockCodes parts, DType dtype);

// Returns what `tensor` is made of if dequantize() has returned it, and otherwise null.
[[nodiscard]] const BlockCodes* codes_of(const Tensor& tensor);

}  // namespace tensorferry
