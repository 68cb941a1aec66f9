// Leaves out the tensors that --drop names.
#pragma once

#include "core/tree.h"
#include "tensorferry/convert.h"

namespace tensorferry {

// A pattern stands for a run of whole keys anywhere in a name, and * in it for any text. Returns what it has
// removed from `tree`.
std::vector<LeftOut> drop_tensors(Tree& tree, const std::vector<std::string>& patterns);

// Throws Error for a pattern by which none of `left_out` was dropped.
void require_dropped(const std::vector<LeftOut>& left_out, const std::vector<std::string>& patterns);

}  // namespace tensorferry
