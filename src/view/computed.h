// Views whose values are computed as they are read. They read their inputs themselves, outside the engine's
// plan, so they suit small tensors. Bad arguments throw Error.
#pragma once
#include "core/tensor.h"

namespace tensorferry {

// Converts between int32, int64 and the floats of 16 bits or more, to int32, int64 or float32. A read throws
// Error at a value that `dtype` cannot hold exactly.
[[nodiscard]] Tensor cast_exactly(const Tensor& tensor, DType dtype);

// Returns, as float32, each row of `tensor` times its entry of `factors`. Rows lie along the first axis.
[[nodiscard]] Tensor multiply_rows(const Tensor& tensor, const Tensor& factors);

}  // namespace tensorferry
