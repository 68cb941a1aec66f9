#include "maxtext/paths.h"

#include <algorithm>
#include <set>

#include "core/text.h"
#include "maxtext/patterns.h"

namespace tensorferry {
namespace {

bool names_optimizer(const Key& key) {
  return is_among(key.text, {"opt_state", "optimizer", "optimizer_state"});
}

bool names_model(const Key& key) {
  return is_among(key.text, {"params", "model", "base", "nnx_aux"}) || is_variable_collection(key.text);
}

// Returns the canonical paths of the weights that have moments. A moment's path ends with its weight's.
std::set<Path> trained_weights(const Tree& state) {
  std::set<Path> trained;
  for (const Leaf& leaf : state) {
    if (!leaf.tensor || !is_optimizer_state(leaf.path)) continue;
    for (auto key = leaf.path.begin(); key != leaf.path.end(); ++key)
      trained.insert(canonical_path({key, leaf.path.end()}));
  }
  return trained;
}

}  // namespace

bool is_variable_collection(std::string_view key) { return key.ends_with("Var") || key == "batch_stats"; }

Role role_of(const Leaf& leaf) {
  if (leaf.kind == Leaf::Kind::kRandomKey) return Role::kRandom;
  Role role = Role::kParameter;
  bool in_router = false;
  std::string_view previous;
  for (const Key& entry : leaf.path) {
    const std::string_view key = entry.text;
    if (key == "rngs" || key.ends_with("_rngs")) return Role::kRandom;
    if (key == "_overwrite_with_gradient" || key == "quant_stats" || key.ends_with("amax_history"))
      return Role::kQuantization;
    // In any other module, `gate/bias` is a parameter like the rest.
    in_router = in_router || module_names().routers.contains(key);
    if (previous == "gate" && key == "bias" && (in_router || role == Role::kVariable))
      return Role::kRouterBias;
    if (key == "nnx_aux" || key.starts_with("cache") || is_variable_collection(key)) role = Role::kVariable;
    previous = key;
  }
  return role;
}

std::vector<Use> classify(const Tree& state) {
  // A model may have a module called `model` or `base` too, so that alone does not make a training state.
  const auto any_root = [&](auto is_wanted) {
    return std::ranges::any_of(
        state, [&](const Leaf& leaf) { return leaf.path.size() > 1 && is_wanted(leaf.path.front()); });
  };
  const bool model_is_apart = any_root([](const Key& key) { return key.text == "params"; }) ||
                              (any_root(names_model) && any_root(names_optimizer));
  const std::set<Path> trained =
      std::ranges::any_of(state, is_factor) ? trained_weights(state) : std::set<Path>();
  const auto use_of = [&](const Leaf& leaf) {
    const Role role = role_of(leaf);
    if (role == Role::kRandom) return Use::kRandom;
    if (is_optimizer_state(leaf.path)) return Use::kOptimizer;
    if (!leaf.path.empty() &&
        (model_is_apart ? !names_model(leaf.path.front()) : unboxed(leaf.path) == Path{{"step"}}))
      return Use::kOther;
    if (is_factor(leaf)) return Use::kFactor;
    const bool is_trained = !trained.empty() && trained.contains(canonical_path(leaf.path));
    return role != Role::kParameter || is_trained ? Use::kVariable : Use::kWeight;
  };
  std::vector<Use> uses;
  std::ranges::transform(state, std::back_inserter(uses), use_of);
  return uses;
}

bool is_optimizer_state(const Path& path) {
  bool is_moment = false;
  bool in_params = false;
  for (const Key& key : path) {
    if (module_names().roots.contains(key.text)) return is_moment;
    if (names_optimizer(key) && !(in_params && key.text == "optimizer")) return true;
    is_moment = is_moment || (!in_params && is_among(key.text, {"mu", "nu"}));
    in_params = in_params || key.text == "params";
  }
  return false;
}

bool has_optimizer(const Tree& tree) {
  return std::ranges::any_of(tree,
                             [](const Leaf& leaf) { return leaf.tensor && is_optimizer_state(leaf.path); });
}

Path::const_iterator find_factor_key(const Path& path) {
  return std::ranges::find_if(path, [&](const Key& key) {
    if (key.text.ends_with("_lora_a") || key.text.ends_with("_lora_b")) return true;
    return is_among(key.text, {"lora_a", "lora_b"}) && unboxed(path).back() == key;
  });
}

bool is_factor(const Leaf& leaf) { return leaf.tensor && find_factor_key(leaf.path) != leaf.path.end(); }

bool is_in_tower(const Leaf& leaf) {
  return std::ranges::count(leaf.path, module_names().tower, &Key::text) > 0;
}

Path unboxed(const Path& path) {
  const bool is_boxed = path.size() > 1 && is_among(path.back().text, {"value", "raw_value"});
  return {path.begin(), path.end() - (is_boxed ? 1 : 0)};
}

Path canonical_path(const Path& path) {
  const Path bare = unboxed(path);
  Path canonical;
  for (const Key& key : bare) {
    const bool is_level = &key != &bare.back();
    if (is_level && (key.text == "params" || (canonical.empty() && names_model(key)))) continue;
    // NNX wraps the state and the step in an optimizer. Anything else in there is its state, and never a
    // weight.
    if (is_level && canonical.empty() && names_optimizer(key)) {
      if (!names_optimizer((&key)[1]) && (&key)[1].text != "step") canonical.push_back({"opt_state"});
      continue;
    }
    if (!canonical.empty() && parse_index(key.text)) {
      canonical.back().text += "_" + key.text;
    } else {
      canonical.push_back({key.text});
    }
  }
  return canonical;
}

std::string weight_kind(const Path& path) {
  Path keys = unboxed(path);
  std::erase_if(keys, [](const Key& key) { return key.text == "params" || parse_index(key.text); });
  return join({keys.end() - std::min<std::ptrdiff_t>(std::ssize(keys), 2), keys.end()});
}

}  // namespace tensorferry
