// The blocks that every family is composed of. Each takes and returns rows of `width`.
#pragma once
#include "forward/builder.h"

namespace tensorferry {

// `module` is the path of the block's tensors in its layer.
[[nodiscard]] std::unique_ptr<Block> make_grouped_attention(Builder& builder, const std::string& module,
                                                            std::int64_t width);
[[nodiscard]] std::unique_ptr<Block> make_latent_attention(Builder& builder, const std::string& module,
                                                           std::int64_t width);
[[nodiscard]] std::unique_ptr<Block> make_delta_net(Builder& builder, const std::string& module,
                                                    std::int64_t width);

// Returns a gated MLP, a mixture of experts, or their sum. The block takes rows that are not yet normalized.
[[nodiscard]] std::unique_ptr<Block> make_feed_forward(Builder& builder, std::int64_t width);

// Returns the block that adds a layer's own input. `embedder` is the path of the module that all layers
// share.
[[nodiscard]] std::unique_ptr<Block> make_layer_input(Builder& builder, const std::string& embedder,
                                                      std::int64_t layer, std::int64_t width);

using Activation = float (*)(float);
// Returns the function that the recipe's `activation` names.
[[nodiscard]] Activation activation_of(Builder& builder);

}  // namespace tensorferry
