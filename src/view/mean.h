// The element-wise mean of several stored arrays, computed as they are read.
#pragma once
#include <span>

#include "core/tensor.h"

namespace tensorferry {

// Returns the mean of `arrays`, which are stored arrays of floats of 16 bits or more and share one grid. The
// result has that grid too, so the planner streams it as it would one of them. It has the dtype of the last
// array, and is rounded as rounded_late() says.
//
// Reading a chunk opens that chunk of every array, in their order, and verifies all their checksums.
[[nodiscard]] Tensor mean(std::span<const Tensor> arrays);

// Returns the memory that one reader of a mean of `count` arrays takes, beside those of the arrays.
[[nodiscard]] std::int64_t mean_reader_bytes(std::int64_t count);

// Returns `rounded`, which is the float32 tensor `exact` rounded to 16 bits. A cast, a scale or a merge of
// the result starts from `exact`, so that no value is rounded twice.
[[nodiscard]] Tensor rounded_late(const Tensor& rounded, const Tensor& exact);

// Returns `tensor` as a stored array with chunks of the shape `cell`. The arrays below `tensor` should have
// random access.
[[nodiscard]] Tensor rechunked(const Tensor& tensor, const Shape& cell);

}  // namespace tensorferry
