// Views that dequantize weights as they are read. Bad dtypes or shapes throw Error.
#pragma once
#include "core/tensor.h"

namespace tensorferry {

// Returns float32(weight) * scale as `dtype`, which is bfloat16 or float32. `weight` is float8_e4m3fn [...,
// rows, columns]. `scales` has one float of 16 bits or more for each block, including the partial blocks at
// the edges.
[[nodiscard]] Tensor dequantize_fp8(const Tensor& weight, const Tensor& scales, std::int64_t block_rows,
                                    std::int64_t block_columns, DType dtype = DType::kBfloat16);

// `blocks` is uint8 [..., n, 16], two 4-bit floats a byte with the low one first. `scales` is uint8 [..., n],
// a power of two for each block. The result is bfloat16, which holds it exactly, as [..., 32 n].
[[nodiscard]] Tensor dequantize_mxfp4(const Tensor& blocks, const Tensor& scales);

}  // namespace tensorferry
