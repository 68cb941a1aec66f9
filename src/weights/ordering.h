// Settles the choices of a recipe that MaxText's tensors do not show, such as the rotary ordering. Each is
// taken from a record or measured on the weights, and never assumed.
#pragma once

#include <set>

#include "weights/load.h"

namespace tensorferry {

// Returns those of `mappings` whose rule `others` do not have for the same weight. They fold and pad nothing,
// so that they only rearrange values.
[[nodiscard]] std::vector<Mapping> mappings_apart(std::span<const Mapping> mappings,
                                                  std::span<const Mapping> others);

// Returns the flat paths of the weights that depend on a choice that is open.
[[nodiscard]] std::set<std::string> unsettled_paths(const BoundRecipe& model);

// Returns `flat`, which has the choices of `model`, as it would be under `forms`.
[[nodiscard]] Tree reordered(Tree flat, const BoundRecipe& model, const Forms& forms);

// Returns the forms that the record of `checkpoint` gives to the open choices of `model`.
[[nodiscard]] Forms recorded_forms(const Checkpoint& checkpoint, const BoundRecipe& model);

// Gives the open choices of `weights` the form under which they resemble `original`, if there is one, or the
// model that --config names. Failing that, it takes the record of the latter. The weights fit their model.
void settle_choices(ModelWeights& weights, const Checkpoint* original, const Resources& resources);

// Throws Error if --model has settled a choice against what such a measurement shows.
void require_resemblance(const ModelWeights& weights, const Checkpoint* original, const Resources& resources);

}  // namespace tensorferry
