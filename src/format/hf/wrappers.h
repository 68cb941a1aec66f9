// Removes the keys that PyTorch's wrappers (torch.compile, DDP, FSDP, activation checkpointing) add to names.
#pragma once
#include "core/findings.h"
#include "core/tree.h"

namespace tensorferry {

// Removes a key that could also be a module's own name, such as `module`, only from the start of `name`,
// unless `is_bold`.
[[nodiscard]] std::string without_wrappers(std::string_view name, bool is_bold);

// Does that to each name of a Hugging Face tree, and notes it. A model that `has_recipe` has no module with a
// wrapper's name. Throws Error if two tensors would get one name.
Findings remove_wrappers(Tree& tree, bool has_recipe);

}  // namespace tensorferry
