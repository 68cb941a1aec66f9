// The tensors that a model's files hold twice, which its recipe lists under `copies`.
#pragma once
#include "weights/load.h"

namespace tensorferry {

// Reads `copy` and its original, if it is stored.
[[nodiscard]] bool copy_differs(const BoundRecipe::Duplicate& copy, const ModelWeights& weights,
                                const Resources& resources);

// Reads the stored copies that must equal their originals, and throws Error if one does not.
void require_true_duplicates(const ModelWeights& weights, const Resources& resources);

// Reads the stored copies that may differ from their originals, and returns a warning for each that does.
[[nodiscard]] std::vector<std::string> differing_copies(const ModelWeights& weights,
                                                        const Resources& resources);

// Adds to `exported` the copies that the source had, and those that the recipe expects.
void add_copies(const ModelWeights& weights, Tree& exported);

}  // namespace tensorferry
