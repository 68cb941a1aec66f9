// Decides what `--scheme` does to an export.
#pragma once
#include "format/hf/weight_schemes.h"
#include "weights/export.h"

namespace tensorferry {

// Chooses the weights to quantize, by the recipe of the config that `out` has. It gives `out` a tensor for
// each expert, and its quantization_config. The weights stay as they are: the writer quantizes them. Throws
// Error if no recipe knows the model, or if the scheme's groups do not divide a weight.
[[nodiscard]] SchemePlan plan_scheme(Converted& out, const ConvertOptions& options);

// Returns whether the Hugging Face tensor `part` of `mapping` is the matrix of a linear layer in the decoder,
// and not one that `model` keeps unquantized.
[[nodiscard]] bool may_be_quantized(const BoundRecipe& model, const Mapping& mapping, std::size_t part);

// Returns `model` with a tensor for each expert's matrix, if its recipe has that form.
[[nodiscard]] BoundRecipe with_separate_experts(BoundRecipe model);

}  // namespace tensorferry
