// Finds the weights in a MaxText tree, however a trainer wrapped them.
#pragma once
#include <optional>

#include "core/findings.h"
#include "core/tree.h"

namespace tensorferry {

// Each weight has its collection as first key, with no wrapping: `params/decoder/decoder_norm/scale`,
// `MoEBiasVar/decoder/...`. Every other leaf is left out, and the notes say which wrapping was found.
struct Unwrapped : Findings {
  Tree weights;
  std::string odd_wrapping;  // how it differs from what `load_parameters_path` takes, or empty
};

// Returns whether `tree` holds the weights or the adapter of at least one MaxText model.
[[nodiscard]] bool holds_maxtext_model(const Tree& tree);

// Returns nullopt if `tree` holds no MaxText model, and throws Error if it holds several. LoRA factors count
// as weights, so that none is dropped silently.
[[nodiscard]] std::optional<Unwrapped> unwrap_weights(const Tree& tree);

// Returns the tree that `load_parameters_path` takes: `params/<collection>/...` beside a `step` of 0.
[[nodiscard]] Tree wrap_weights(Tree weights);

}  // namespace tensorferry
