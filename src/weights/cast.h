// Applies --dtype to a tree that keeps its names.
#pragma once
#include "weights/resolve.h"

namespace tensorferry {

// Returns the dtype that --dtype names. Throws Error for one that it does not take.
[[nodiscard]] std::optional<DType> requested_dtype(const std::string& name);

// Casts the arrays of wide floats. It skips the scales of quantized weights, and the tensors whose dtype a
// built-in recipe or the recipe of `resolved` pins.
void cast_tree(Tree& tree, DType dtype, const std::optional<ResolvedModel>& resolved);

}  // namespace tensorferry
