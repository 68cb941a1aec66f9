// --dtype for a tree that keeps its names.
#pragma once
#include "core/tree.h"

namespace tensorferry {

// Casts the arrays of wide floats, but not the scales of packed weights, nor those whose dtype a built-in
// recipe pins.
void recast(Tree& tree, DType dtype);

}  // namespace tensorferry
