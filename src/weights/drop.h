// Leaves out the tensors that --drop names, and those that a change of the weights outdates.
#pragma once

#include "core/tree.h"
#include "tensorferry/convert.h"

namespace tensorferry {

// A pattern stands for a run of whole keys anywhere in a name, and * in it for any text. Returns what it has
// removed from `tree`.
std::vector<LeftOut> drop_tensors(Tree& tree, const std::vector<std::string>& patterns);

// Removes the optimizer's state from `tree`, whose weights have been changed, and returns it under `reason`.
[[nodiscard]] std::vector<LeftOut> leave_out_optimizer(Tree& tree, const std::string& reason);

// Throws Error for a pattern by which none of `left_out` was dropped.
void require_dropped(const std::vector<LeftOut>& left_out, const std::vector<std::string>& patterns);

}  // namespace tensorferry
