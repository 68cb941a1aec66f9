// Views that dequantize weights as they are read. Bad dtypes or shapes throw Error.
#pragma once
#include "core/tensor.h"

namespace tensorferry {

// `weight` is float8_e4m3fn [..., rows, columns]. `scales` has one wide float for each block, the short
// blocks at the edges too. Each value is float32(weight) * scale, as `dtype`: bfloat16 or float32.
[[nodiscard]] Tensor dequantize_fp8(const Tensor& weight, const Tensor& scales, std::int64_t block_rows,
                                    std::int64_t block_columns, DType dtype = DType::kBfloat16);

// `blocks` is uint8 [..., n, 16], two 4-bit floats a byte with the low one first. `scales` is uint8 [..., n],
// a power of two for each block. The result is bfloat16, which holds it exactly, as [..., 32 n].
[[nodiscard]] Tensor dequantize_mxfp4(const Tensor& blocks, const Tensor& scales);

}  // namespace tensorferry
