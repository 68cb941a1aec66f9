// What the paths of a training state mean, whether Linen, NNX or a MaxText trainer spelled them.
#pragma once
#include "core/tree.h"

namespace tensorferry {

enum class Part : std::uint8_t {
  kWeight,     // a parameter or another variable of the model
  kRandom,     // RNG keys and counters
  kOptimizer,  // its moments and counts
  kBeside,     // the step, and whatever else stands beside the model
};

[[nodiscard]] std::vector<Part> parts_of(const Tree& state);

// What a run that trains an adapter does with a leaf.
enum class Share : std::uint8_t {
  kBase,      // a weight that it never changes
  kFactor,    // of the adapter
  kVariable,  // of the model, which starts as the base's and may change: a statistic, a weight with moments
  kRest,      // RNG state, the optimizer, the step
};

[[nodiscard]] std::vector<Share> shares_of(const Tree& state);

// Without NNX's last key `value`.
[[nodiscard]] Path bare_path(const Path& path);

// The one name that a leaf has in all spellings: with no wrapping, and `layers/0` as `layers_0`.
[[nodiscard]] Path common_path(const Path& path);

}  // namespace tensorferry
