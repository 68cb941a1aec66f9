// Tells which layer of the decoder a tensor belongs to, for the commands that report by layer.
#pragma once
#include "weights/resolve.h"

namespace tensorferry {

// Returns MaxText's `tree` in the flat form, or nullopt if it has no layers that can be told apart.
// `resolved` settles what the tree leaves open.
[[nodiscard]] std::optional<Tree> layer_by_layer(const Tree& tree,
                                                 const std::optional<ResolvedModel>& resolved);

// Returns the layer in a path of the flat form, of Hugging Face or of a library. A tower's layers, and those
// that predict further tokens, have none.
[[nodiscard]] std::optional<std::int64_t> decoder_layer_of(const Path& path);

// Returns whether the leaf counts in the figures of its layer. Optimizer state and integers do not.
[[nodiscard]] bool is_layer_weight(const Leaf& leaf);

}  // namespace tensorferry
