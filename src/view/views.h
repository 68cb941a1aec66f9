// Views over lazy tensors. They read no data, keep their inputs' sources open and are safe to call from any
// thread. Any chain of them runs as one strided copy with one fused conversion. Bad arguments throw Error.
#pragma once
#include <memory>
#include <span>
#include <vector>

#include "core/tensor.h"

namespace tensorferry {

[[nodiscard]] Tensor stored(std::shared_ptr<const Source> source);

// A tensor that owns a copy of `bytes`, which are in C order.
[[nodiscard]] Tensor literal(DType dtype, const Shape& shape, Bytes bytes);

// Takes no memory at any size, so it also stands for a tensor of which only the type is known.
[[nodiscard]] Tensor zeros(DType dtype, const Shape& shape);

// The same elements in C order, under another shape of the same volume.
[[nodiscard]] Tensor reshape(const Tensor& tensor, const Shape& shape);

// Axis i of the result is axis order[i] of `tensor`.
[[nodiscard]] Tensor transpose(const Tensor& tensor, std::span<const int> order);

// The indices [start, stop) of `axis`.
[[nodiscard]] Tensor slice(const Tensor& tensor, int axis, std::int64_t start, std::int64_t stop);

// One index of `axis`, which the result lacks.
[[nodiscard]] Tensor take(const Tensor& tensor, int axis, std::int64_t index);

// Joins `parts`, which agree in dtype and in every other axis, along `axis`.
[[nodiscard]] Tensor concat(std::span<const Tensor> parts, int axis);

// Joins `parts` along a new axis: 32 of [4096, 14336] at axis 1 give [4096, 32, 14336].
[[nodiscard]] Tensor stack(std::span<const Tensor> parts, int axis);

// Rounds to nearest even. `tensor` is a wide float, and `dtype` is bfloat16, float16 or float32.
// The engine counts the values that a chain of these and the next three cannot give back.
[[nodiscard]] Tensor cast(const Tensor& tensor, DType dtype);

// One float32 operation with subnormals kept. The result is float32.
[[nodiscard]] Tensor multiply(const Tensor& tensor, float factor);
[[nodiscard]] Tensor divide(const Tensor& tensor, float divisor);
[[nodiscard]] Tensor add(const Tensor& tensor, float offset);

}  // namespace tensorferry
