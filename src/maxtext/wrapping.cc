#include "maxtext/wrapping.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/text.h"
#include "maxtext/address.h"
#include "maxtext/paths.h"
#include "view/views.h"

namespace tensorferry {
namespace {

constexpr const char* kParams = "params";
// A training run keeps variables under `nnx_aux/model`, and does not record their collection.
constexpr const char* kAuxiliary = "nnx_aux";

// AQT's serving checkpoints keep the quantized weights themselves in `aqt`.
bool is_collection(const Key& key) { return is_variable_collection(key.text) || key.text == "aqt"; }

bool starts_with(const Path& path, const Path& prefix) {
  return path.size() > prefix.size() && std::equal(prefix.begin(), prefix.end(), path.begin());
}

// Returns the keys before `decoder` or `token_embedder`, if the path leads into a model.
std::optional<Path> model_prefix(const Path& path) {
  static const LayerKeys usual;
  for (auto key = path.begin(); path.end() - key > 1; ++key) {
    const std::string& next = key[1].text;
    const bool is_decoder =
        key->text == kDecoder &&
        (next.find("layer") != std::string::npos || usual.is_layer_key(next) ||
         is_among(next, {"decoder_norm", "logits_dense", "token_embedder", "pipeline_module"}));
    if (is_decoder || key->text == "token_embedder") return Path(path.begin(), key);
  }
  return std::nullopt;
}

// Returns where each model's parameters are. A state also holds a model's tree as moments and variables.
std::set<Path> find_roots(const Tree& tree) {
  std::set<Path> roots;
  for (const Leaf& leaf : tree) {
    std::optional<Path> prefix = leaf.tensor ? model_prefix(leaf.path) : std::nullopt;
    if (!prefix || is_optimizer_state(leaf.path) || std::ranges::any_of(*prefix, is_collection)) continue;
    if (role_of(leaf) == Role::kParameter) roots.insert(std::move(*prefix));
  }
  if (roots.empty()) {
    roots = marked_prefixes(tree);
    std::erase_if(roots, [](Path root) {
      root.push_back({kDecoder});
      return is_optimizer_state(root);
    });
  }
  const auto is_unusual = [](const Path& root) {
    return !std::ranges::all_of(root, [](const Key& key) {
      return is_among(key.text, {kParams, "base", "model"});
    });
  };
  if (!std::ranges::all_of(roots, is_unusual)) std::erase_if(roots, is_unusual);
  return roots;
}

// Returns the leaf's path as `<collection>/decoder/...`, or nullopt if it is not in the model at `root`.
std::optional<Path> collection_path(const Leaf& leaf, const Path& root) {
  const Path& path = leaf.path;
  const auto under = [&](const std::string& collection, std::size_t start) {
    Path result = unboxed({path.begin() + static_cast<std::ptrdiff_t>(start), path.end()});
    const ModuleNames& names = module_names();
    const auto table = result.empty() ? names.tables.end() : names.tables.find(result.back().text);
    result.insert(result.begin(), {role_of(leaf) == Role::kRouterBias ? names.router_biases
                                   : table != names.tables.end()      ? table->second
                                                                      : collection});
    return result;
  };
  if (starts_with(path, {{kAuxiliary}, {"model"}})) return under(kAuxiliary, 2);

  const bool has_collections = !root.empty() && root.back().text == kParams;
  const Path parent(root.begin(), root.end() - (has_collections ? 1 : 0));
  if (starts_with(path, parent) && is_collection(path[parent.size()]))
    return under(path[parent.size()].text, parent.size() + 1);
  if (!starts_with(path, root) || model_prefix(path).value_or(root) != root) return std::nullopt;
  if (is_among(path[root.size()].text, {"step", kAuxiliary})) return std::nullopt;
  return under(kParams, root.size());
}

// Returns which kind of training state the leaf is, or an empty string if it may be a weight.
std::string_view bookkeeping(const Leaf& leaf) {
  if (is_optimizer_state(leaf.path)) return "optimizer state";
  if (role_of(leaf) == Role::kRandom) return "RNG state";
  if (role_of(leaf) == Role::kQuantization) return "quantization statistics";
  if (!leaf.path.empty() && leaf.path.front().text == "step") return "step counter";
  return leaf.tensor ? "" : "not a tensor";
}

std::string describe(const Path& root, bool has_value_leaves) {
  const std::string place = root.empty() ? "at the top of the tree" : "under " + printable(root);
  if (has_value_leaves) return place + ", with an NNX `value` key below each";
  return root == Path{{kParams}, {kParams}} ? "" : place;
}

}  // namespace

bool holds_maxtext_model(const Tree& tree) { return !find_roots(tree).empty(); }

std::optional<Unwrapped> unwrap_weights(const Tree& tree) {
  const std::set<Path> roots = find_roots(tree);
  if (roots.empty()) return std::nullopt;
  if (roots.size() > 1) {
    std::vector<std::string> names;
    std::ranges::transform(roots, std::back_inserter(names),
                           [](const Path& root) { return join(root) + "/"; });
    throw invalid("it holds {} models, and nothing tells which is meant: {}", roots.size(), listed(names));
  }
  const auto root = roots.begin();
  Unwrapped result;
  bool has_value_leaves = false;
  std::set<Path> taken;
  // A variable's own collection overrides a stale copy among the parameters, as it does in MaxText.
  for (const bool among_parameters : {false, true}) {
    for (const Leaf& leaf : tree) {
      if (starts_with(leaf.path, *root) != among_parameters) continue;
      const std::string_view reason = bookkeeping(leaf);
      std::optional<Path> path = reason.empty() ? collection_path(leaf, *root) : std::nullopt;
      if (!path) {
        result.left_out.push_back(
            {join(leaf.path), std::string(reason.empty() ? "outside the model" : reason)});
      } else if (!taken.insert(*path).second) {
        result.left_out.push_back({join(leaf.path), "a second copy of " + printable(*path)});
      } else {
        has_value_leaves = has_value_leaves || path->back() != leaf.path.back();
        result.weights.push_back({std::move(*path), leaf.tensor, leaf.kind, leaf.text});
      }
    }
  }
  result.odd_wrapping = describe(*root, has_value_leaves);
  if (!result.odd_wrapping.empty()) result.notes.push_back("the weights are " + result.odd_wrapping);
  return result;
}

Tree wrap_weights(Tree weights) {
  for (Leaf& leaf : weights) {
    if (leaf.path.front().text == kAuxiliary) {
      leaf.path.insert(leaf.path.begin() + 1, {"model"});
    } else {
      leaf.path.insert(leaf.path.begin(), {kParams});
    }
  }
  weights.push_back({{{"step"}}, zeros(DType::kInt64, {}), Leaf::Kind::kScalar});
  return weights;
}

}  // namespace tensorferry
