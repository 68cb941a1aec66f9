// Tunix keeps the optimizer in a second item of the step. In a tree, that item is the level of its name.
#pragma once
#include "format/checkpoint.h"

namespace tensorferry::orbax {

inline constexpr const char* kOptimizerItem = "optimizer_state";

// Takes the leaves of that item out of `tree`, if `item` is the one that has it beside.
[[nodiscard]] Tree take_optimizer_item(Tree& tree, const std::string& item);

// With the leaves of that item, if the step has it.
[[nodiscard]] Checkpoint with_optimizer_item(Checkpoint checkpoint);

}  // namespace tensorferry::orbax
