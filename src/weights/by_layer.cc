#include "weights/by_layer.h"

#include <algorithm>

#include "core/text.h"
#include "maxtext/paths.h"

namespace tensorferry {

std::optional<Tree> layer_by_layer(const Tree& tree, const std::optional<ResolvedModel>& resolved) {
  if (!layout_of(tree)) return std::nullopt;
  return probe([&] { return std::optional(flatten_layers(tree, plan_of(resolved)).tree); });
}

std::optional<std::int64_t> decoder_layer_of(const Path& path) {
  const std::vector<std::string> keys = split(join(path, '.'), '.');
  for (std::size_t i = 0; i < keys.size(); ++i) {
    const std::string& key = keys[i];
    if (is_known("beside_the_decoder", key)) return std::nullopt;
    if (is_known("layer_lists", key) && i + 1 < keys.size() && parse_index(keys[i + 1]))
      return parse_index(keys[i + 1]);
    const std::size_t end = key.rfind('_');
    if (end == std::string::npos || !is_known("layer_lists", key.substr(0, end))) continue;
    if (const std::optional<std::int64_t> layer = parse_index(key.substr(end + 1))) return layer;
  }
  return std::nullopt;
}

bool is_layer_weight(const Leaf& leaf) {
  return leaf.tensor && leaf.tensor.dtype() >= DType::kFloat4E2m1fn && !is_optimizer_state(leaf.path) &&
         role_of(leaf) != Role::kQuantization;
}

}  // namespace tensorferry
