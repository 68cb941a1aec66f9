// Finds the weights in a MaxText tree, however a trainer wrapped them.
#pragma once
#include <optional>
#include <string>
#include <vector>

#include "core/tree.h"
#include "tensorferry/convert.h"

namespace tensorferry {

// Weights have their collection as first key, with no wrapping: `params/decoder/decoder_norm/scale`,
// `MoEBiasVar/decoder/...`.
struct Unwrapped {
  Tree weights;
  std::vector<LeftOut> left_out;   // every other leaf: optimizer state, step, RNG and other bookkeeping
  std::vector<std::string> notes;  // the wrapping that was found
  std::string odd_wrapping;        // how it differs from what `load_parameters_path` takes, or empty
};

// Nothing if `tree` holds no MaxText model. Adapter factors count as weights, so that none is dropped unseen.
[[nodiscard]] std::optional<Unwrapped> unwrap_weights(const Tree& tree);

// The tree that `load_parameters_path` takes: `params/<collection>/...` beside a `step` of 0.
[[nodiscard]] Tree wrap_weights(Tree weights);

}  // namespace tensorferry
