#include "maxtext/state_paths.h"

#include <algorithm>
#include <unordered_set>

#include "core/text.h"
#include "maxtext/paths.h"

namespace tensorferry {
namespace {

bool is_optimizer(const Key& key) {
  return key.text == "opt_state" || key.text == "optimizer" || key.text == "optimizer_state";
}

bool holds_model(const Key& key) {
  return key.text == "params" || key.text == "model" || key.text == "base" || key.text == "nnx_aux" ||
         is_variable_collection(key.text);
}

}  // namespace

std::vector<Part> parts_of(const Tree& state) {
  // A model may have a module called `model` or `base` too, so that alone does not make a training state.
  const auto any_root = [&](auto is_wanted) {
    return std::ranges::any_of(
        state, [&](const Leaf& leaf) { return leaf.path.size() > 1 && is_wanted(leaf.path.front()); });
  };
  const bool model_is_apart = any_root([](const Key& key) { return key.text == "params"; }) ||
                              (any_root(holds_model) && any_root(is_optimizer));
  std::vector<Part> parts;
  for (const Leaf& leaf : state) {
    const Path path = bare_path(leaf.path);
    const bool is_beside =
        !path.empty() && (model_is_apart ? !holds_model(path.front()) : path == Path{{"step"}});
    if (role_of(leaf) == Role::kRandom) {
      parts.push_back(Part::kRandom);
    } else if (std::ranges::any_of(path, is_optimizer)) {
      parts.push_back(Part::kOptimizer);
    } else {
      parts.push_back(is_beside ? Part::kBeside : Part::kWeight);
    }
  }
  return parts;
}

std::vector<Share> shares_of(const Tree& state) {
  const std::vector<Part> parts = parts_of(state);
  // A moment's path ends with that of its weight.
  std::unordered_set<std::string> trained;
  for (std::size_t i = 0; i < state.size(); ++i) {
    if (parts[i] != Part::kOptimizer || !state[i].tensor) continue;
    const Path& path = state[i].path;
    for (auto key = path.begin(); key != path.end(); ++key)
      trained.insert(join(common_path({key, path.end()})));
  }
  std::vector<Share> shares;
  for (std::size_t i = 0; i < state.size(); ++i) {
    const Path path = common_path(state[i].path);
    if (parts[i] != Part::kWeight || path.empty()) {
      shares.push_back(Share::kRest);
    } else if (path.back().text.ends_with("lora_a") || path.back().text.ends_with("lora_b")) {
      shares.push_back(Share::kFactor);
    } else {
      const bool changes = role_of(state[i]) != Role::kParameter || trained.contains(join(path));
      shares.push_back(changes ? Share::kVariable : Share::kBase);
    }
  }
  return shares;
}

Path bare_path(const Path& path) {
  const bool is_boxed = path.size() > 1 && (path.back().text == "value" || path.back().text == "raw_value");
  return {path.begin(), path.end() - (is_boxed ? 1 : 0)};
}

Path common_path(const Path& path) {
  const Path bare = bare_path(path);
  Path common;
  for (const Key& key : bare) {
    const bool is_last = &key == &bare.back();
    const bool is_wrapping = holds_model(key) || key.text == "optimizer" || key.text == "optimizer_state";
    if (!is_last && (key.text == "params" || (common.empty() && is_wrapping))) continue;
    if (!common.empty() && parse_index(key.text)) {
      common.back().text += "_" + key.text;
    } else {
      common.push_back({key.text});
    }
  }
  return common;
}

}  // namespace tensorferry
