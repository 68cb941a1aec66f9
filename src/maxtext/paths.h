// What a leaf of a MaxText tree is for, as far as its path tells.
#pragma once
#include "core/tree.h"

namespace tensorferry {

enum class Role : std::uint8_t {
  kParameter,     // a weight, an adapter factor, or an optimizer's moment of one
  kRouterBias,    // DeepSeek's: a weight that is not trained by gradients
  kVariable,      // any other variable of the model, or a cache
  kRandom,        // RNG keys and counters
  kQuantization,  // statistics that quantized training keeps
};

[[nodiscard]] Role role_of(const Leaf& leaf);

// Flax names a collection of custom variables after their class: MoEBiasVar, Tid2EidVar.
[[nodiscard]] bool is_variable_collection(std::string_view key);

}  // namespace tensorferry
