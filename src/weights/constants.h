// Values that a Hugging Face model stores and MaxText takes for granted: a recipe's `constants`, and the
// zeros past a rule's `rows`. An import checks them before it drops them, and an export writes them again.
#pragma once
#include "weights/load.h"

namespace tensorferry {

// Returns the recipe's `constants` as int64 vectors, under their Hugging Face names.
[[nodiscard]] Tree constants_of(const BoundRecipe& model);

// Moves those constants that the weights hold to their duplicates.
void set_constants_aside(ModelWeights& weights);

// Throws Error if the source has other values than MaxText would use. The weights fit their model.
void require_true_constants(const ModelWeights& weights, const Resources& resources);

}  // namespace tensorferry
