// Compares tensors value by value, as jobs on the engine.
#pragma once
#include "core/tensor.h"
#include "kernel/sums.h"
#include "tensorferry/diff.h"

namespace tensorferry {

// Compares each pair of tensors, and fills in the figures of its entry of `results`. The tensors of
// a pair have one shape. Uses the tolerances and the resources of `options`. Returns each pair's products.
std::vector<InnerProducts> compare_values(std::vector<Tensor> pairs, const DiffOptions& options,
                                          std::vector<Difference>& results);

// Returns whether each pair has the same bits. The tensors of a pair have one shape and one dtype.
[[nodiscard]] bool same_bits(std::vector<Tensor> pairs, Resources resources);

// Returns whether two weights have the same values, even if their float dtypes differ.
[[nodiscard]] bool same_weight(const Tensor& a, const Tensor& b, const Resources& resources);

}  // namespace tensorferry
