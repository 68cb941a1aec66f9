// Views over lazy tensors. They read no data, keep their inputs' sources open and are safe to call from any
// thread. Bad arguments throw Error.
//
// Each view adds a Node (lower.h) to a Tensor's expression. To fetch a box, lower() describes its elements as
// a Walk (walk.h) and hands it down the Nodes, which yields Transfers. So any chain of views runs as one
// strided copy out of each chunk, with the arithmetic fused in. gather.h runs the Transfers. dequantize.cc
// and merge.h compute from several tensors, so each makes a Source that wraps its inputs.
#pragma once
#include <memory>
#include <span>
#include <vector>

#include "core/tensor.h"

namespace tensorferry {

[[nodiscard]] Tensor stored(std::shared_ptr<const Source> source);

// Returns a tensor that owns a copy of `bytes`, which are in C order.
[[nodiscard]] Tensor literal(DType dtype, const Shape& shape, Bytes bytes);

// Returns zeros that take no memory at any size, so the result also stands for a tensor of which only the
// dtype and shape are known.
[[nodiscard]] Tensor zeros(DType dtype, const Shape& shape);

// Returns the same elements in C order, under another shape of the same volume.
[[nodiscard]] Tensor reshape(const Tensor& tensor, const Shape& shape);

// Permutes the axes: axis i of the result is axis order[i] of `tensor`.
[[nodiscard]] Tensor transpose(const Tensor& tensor, std::span<const int> order);

// Returns the indices [start, stop) of `axis`.
[[nodiscard]] Tensor slice(const Tensor& tensor, int axis, std::int64_t start, std::int64_t stop);

// Returns one index of `axis`, and drops that axis.
[[nodiscard]] Tensor take(const Tensor& tensor, int axis, std::int64_t index);

// Joins `parts`, which agree in dtype and in every other axis, along `axis`.
[[nodiscard]] Tensor concat(std::span<const Tensor> parts, int axis);

// Joins `parts` along a new axis: 32 of [4096, 14336] at axis 1 give [4096, 32, 14336].
[[nodiscard]] Tensor stack(std::span<const Tensor> parts, int axis);

// Rounds to nearest even. `tensor` is a float of 16 bits or more, and `dtype` is bfloat16, float16 or
// float32. The engine counts the values that a chain of casts and the next three operations changes
// irreversibly.
[[nodiscard]] Tensor cast(const Tensor& tensor, DType dtype);

// Each does one float32 operation, with subnormals kept. The result is float32.
[[nodiscard]] Tensor multiply(const Tensor& tensor, float factor);
[[nodiscard]] Tensor divide(const Tensor& tensor, float divisor);
[[nodiscard]] Tensor add(const Tensor& tensor, float offset);

// Views that dequantize weights as they are read. Bad dtypes or shapes throw Error.
// Returns float32(weight) * scale as `dtype`, which is bfloat16 or float32. `weight` is float8_e4m3fn [...,
// rows, columns]. `scales` has one float of 16 bits or more for each block, including the partial blocks at
// the edges.
[[nodiscard]] Tensor dequantize_fp8(const Tensor& weight, const Tensor& scales, std::int64_t block_rows,
                                    std::int64_t block_columns, DType dtype = DType::kBfloat16);

// `blocks` is uint8 [..., n, 16], two 4-bit floats a byte with the low one first. `scales` is uint8 [..., n],
// a power of two for each block. The result is bfloat16, which holds it exactly, as [..., 32 n].
[[nodiscard]] Tensor dequantize_mxfp4(const Tensor& blocks, const Tensor& scales);

}  // namespace tensorferry
