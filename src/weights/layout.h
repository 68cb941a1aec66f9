// Chooses the layout of a model's layers.
#pragma once
#include "recipe/bound_recipe.h"

namespace tensorferry {

// Returns `asked`, or else the scanned layout if MaxText has one for the model. A recipe says that it has
// none with the argument scan_layers=false. Throws Error if that contradicts `asked`.
[[nodiscard]] Layout layout_for(const BoundRecipe& model, std::optional<Layout> asked);

}  // namespace tensorferry
