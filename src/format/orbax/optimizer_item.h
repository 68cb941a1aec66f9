// Tunix keeps the optimizer in a second item of the step. In our tree, that item is the subtree under its
// name.
#pragma once
#include "format/checkpoint.h"

namespace tensorferry::orbax {

inline constexpr const char* kOptimizerItem = "optimizer_state";

// Moves the optimizer's leaves out of `tree` and returns them, if `item` is the one that Tunix saves the
// optimizer beside.
[[nodiscard]] Tree take_optimizer_item(Tree& tree, const std::string& item);

// Returns `checkpoint` with the optimizer's leaves added, if its step has that item.
[[nodiscard]] Checkpoint with_optimizer_item(Checkpoint checkpoint);

}  // namespace tensorferry::orbax
