// Compares tensors value by value, as jobs on the engine.
#pragma once
#include "core/tensor.h"
#include "tensorferry/diff.h"

namespace tensorferry {

// The tensors come in pairs of one shape, and `results` has an entry for each pair, whose counts and maxima
// this adds to. It uses the tolerances and the resources of `options`.
void compare_values(std::vector<Tensor> pairs, const DiffOptions& options, std::vector<Difference>& results);

// Returns whether each pair has the same bits. The tensors of a pair have one shape and one dtype.
[[nodiscard]] bool same_bits(std::vector<Tensor> pairs, Resources resources);

// Returns whether two weights have the same values, in whichever wide float each is stored.
[[nodiscard]] bool same_weight(const Tensor& a, const Tensor& b, const Resources& resources);

}  // namespace tensorferry
