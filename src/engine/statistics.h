// Measures the values of tensors, as a job on the engine.
#pragma once
#include "core/tensor.h"
#include "kernel/sums.h"
#include "tensorferry/options.h"

namespace tensorferry {

// Returns the magnitudes of each tensor. They do not depend on the threads or the memory.
[[nodiscard]] std::vector<Magnitudes> measure_tensors(std::vector<Tensor> tensors,
                                                      const Resources& resources);

}  // namespace tensorferry
