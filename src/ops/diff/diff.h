// The comparison of values behind `diff`.
#pragma once
#include "core/tensor.h"
#include "tensorferry/diff.h"

namespace tensorferry {

// The tensors come in pairs of one shape, and `results` has an entry for each pair. Adds to its counts and
// maxima. Uses the tolerances and the resources of `options`.
void compare_values(std::vector<Tensor> pairs, const DiffOptions& options, std::vector<Difference>& results);

}  // namespace tensorferry
