#include "maxtext/predictions.h"

#include <algorithm>
#include <set>

#include "maxtext/paths.h"

namespace tensorferry {
namespace {

// Returns the key of the prediction layer that holds the leaf, or an empty string.
std::string prediction_layer_of(const Leaf& leaf) {
  // An m3 model has only one.
  const Path path = canonical_path(leaf.path);
  if (!path.empty() && path.front().text == "mtp") return "mtp";
  const auto block = std::ranges::find(leaf.path, "mtp_block", &Key::text);
  return leaf.path.end() - block > 1 ? block[1].text : "";
}

}  // namespace

std::vector<LeftOut> leave_out_predictions(Tree& tree, const Tree& wanted) {
  std::set<std::string> kept{""};
  for (const Leaf& leaf : wanted) kept.insert(prediction_layer_of(leaf));
  std::vector<LeftOut> left_out;
  std::erase_if(tree, [&](const Leaf& leaf) {
    if (kept.contains(prediction_layer_of(leaf))) return false;
    left_out.push_back({join(leaf.path), "a multi-token-prediction layer, which the model does without"});
    return true;
  });
  return left_out;
}

}  // namespace tensorferry
