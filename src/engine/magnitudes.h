// Finds the largest magnitude in each of some tensors, as a job on the engine.
#pragma once
#include <vector>

#include "core/tensor.h"
#include "tensorferry/options.h"

namespace tensorferry {

// The tensors are bfloat16, float16 or float32. NaN counts as larger than all.
[[nodiscard]] std::vector<float> largest_magnitudes(const std::vector<Tensor>& tensors,
                                                    const Resources& resources);

}  // namespace tensorferry
