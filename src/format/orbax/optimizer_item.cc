#include <algorithm>

#include "format/orbax/reader.h"

namespace tensorferry::orbax {
namespace {

constexpr std::string_view kModelItem = "model_params";

}  // namespace

bool is_in_optimizer_item(const Leaf& leaf) {
  return leaf.path.size() > 1 && leaf.path.front().text == kOptimizerItem;
}

Tree take_optimizer_item(Tree& tree, const std::string& item) {
  if (item != kModelItem) return {};
  Tree model;
  Tree optimizer;
  for (const Leaf& leaf : tree) {
    const bool is_optimizer = is_in_optimizer_item(leaf);
    Path& path = (is_optimizer ? optimizer : model).emplace_back(leaf).path;
    if (is_optimizer) path.erase(path.begin());
  }
  if (model.empty()) return {};
  tree = std::move(model);
  return optimizer;
}

Checkpoint with_optimizer_item(Checkpoint checkpoint) {
  if (checkpoint.item != kModelItem) return checkpoint;
  if (std::ranges::count(checkpoint.lost_items, kOptimizerItem) > 0)
    require_not_lost(checkpoint.step_folder, kOptimizerItem);
  if (std::ranges::count(checkpoint.other_items, kOptimizerItem) > 0)
    append(checkpoint.tree, tree_under_name(checkpoint, kOptimizerItem));
  return checkpoint;
}

}  // namespace tensorferry::orbax
