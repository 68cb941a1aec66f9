#include "maxtext/paths.h"

namespace tensorferry {

bool is_variable_collection(std::string_view key) { return key.ends_with("Var") || key == "batch_stats"; }

Role role_of(const Leaf& leaf) {
  if (leaf.kind == Leaf::Kind::kRandomKey) return Role::kRandom;
  Role role = Role::kParameter;
  bool in_router = false;
  std::string_view previous;
  for (const Key& entry : leaf.path) {
    const std::string_view key = entry.text;
    if (key == "rngs" || key.ends_with("_rngs")) return Role::kRandom;
    if (key == "_overwrite_with_gradient" || key == "quant_stats" || key.ends_with("amax_history")) {
      return Role::kQuantization;
    }
    // GPT-OSS has a `gate/bias` too, which is a parameter like any other.
    in_router = in_router || key == "DeepSeekMoeBlock_0";
    if (previous == "gate" && key == "bias" && (in_router || role == Role::kVariable))
      return Role::kRouterBias;
    if (key == "nnx_aux" || key.starts_with("cache") || is_variable_collection(key)) role = Role::kVariable;
    previous = key;
  }
  return role;
}

}  // namespace tensorferry
