// Moves a Hugging Face tree from one form of a recipe's choices to another.
#pragma once
#include "recipe/mapping.h"

namespace tensorferry {

struct Respelled {
  std::size_t removed = 0;
  std::size_t added = 0;
};

// Replaces the tensors that `from` and `to` spell differently. It changes nothing if the tree lacks one of
// them.
Respelled respell(Tree& tree, std::span<const Mapping> from, std::span<const Mapping> to);

}  // namespace tensorferry
