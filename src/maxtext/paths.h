// Says what the paths of a model or a training state mean, whether Linen, NNX or a MaxText trainer wrote
// them.
//
// This is the one classifier of paths, and the Python package asks it too. A leaf's Role says which kind of
// variable it is or, in an optimizer, is a moment of. Its Use says what the state has it for, which also
// depends on the rest of the tree. wrapping.h builds on both to find a MaxText model's weights, and layers.h
// to rearrange its layers by a pattern of patterns.h. The names of MaxText's modules are in
// recipes/layers.yaml.
#pragma once
#include <optional>

#include "core/tree.h"

namespace tensorferry {

enum class Role : std::uint8_t {
  kParameter,     // a weight or an adapter's factor
  kRouterBias,    // a weight that is not trained by gradients
  kVariable,      // any other variable of the model, or a cache
  kRandom,        // RNG keys and counters
  kQuantization,  // statistics that quantized training keeps
};

[[nodiscard]] Role role_of(const Leaf& leaf);

// The first three values belong to the model.
enum class Use : std::uint8_t {
  kWeight,     // a parameter, which stays frozen if there is an adapter
  kFactor,     // a factor of a LoRA adapter
  kVariable,   // a statistic, or a parameter that is trained beside an adapter
  kRandom,     // RNG keys and counters
  kOptimizer,  // optimizer state: moments and counts
  kOther,      // the step, and anything else outside the model
};

// Returns the use of each leaf of `state`.
[[nodiscard]] std::vector<Use> classify(const Tree& state);
[[nodiscard]] inline bool is_in_model(Use use) { return use <= Use::kVariable; }

// A module of the model may be called `mu` or `optimizer`, so only the keys above the model count.
[[nodiscard]] bool is_optimizer_state(const Path& path);
[[nodiscard]] bool has_optimizer(const Tree& tree);

// These find a LoRA factor, and also an optimizer's moment of one.
[[nodiscard]] Path::const_iterator find_factor_key(const Path& path);
[[nodiscard]] bool is_factor(const Leaf& leaf);

// Returns whether the leaf is in a vision tower.
[[nodiscard]] bool is_in_tower(const Leaf& leaf);

// Flax names a collection of custom variables after their class, which ends in `Var`.
[[nodiscard]] bool is_variable_collection(std::string_view key);

// Returns `path` without the last key that NNX adds for a Variable.
[[nodiscard]] Path unboxed(const Path& path);

// Returns the one path that a leaf has in all spellings: with no wrapping, and with `layers/0` as `layers_0`.
[[nodiscard]] Path canonical_path(const Path& path);

// Returns what a weight is called in every layout, such as `wo/kernel`. A LoRA record stores these names.
[[nodiscard]] std::string weight_kind(const Path& path);

}  // namespace tensorferry
