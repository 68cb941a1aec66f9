#include "weights/respell.h"

#include <set>

#include "core/lists.h"
#include "weights/ordering.h"

namespace tensorferry {
namespace {

// Returns those of `mappings` that `others` lack or give another name, without their folds.
std::vector<Mapping> spelled_apart(std::span<const Mapping> mappings, std::span<const Mapping> others) {
  std::set<std::string> names;
  for (const Mapping& mapping : mappings) names.insert(mapping.hf_name(0, 0));
  std::vector<Mapping> alike(others.begin(), others.end());
  std::erase_if(alike, [&](const Mapping& other) { return !names.contains(other.hf_name(0, 0)); });
  return mappings_apart(mappings, alike);
}

Tensors by_joined_path(const Tree& tree) {
  Tensors tensors;
  for (const Leaf& leaf : tree) {
    if (leaf.tensor) tensors.emplace(join(leaf.path), leaf.tensor);
  }
  return tensors;
}

}  // namespace

Respelled respell(Tree& tree, std::span<const Mapping> from, std::span<const Mapping> to) {
  const std::vector<Mapping> stored = spelled_apart(from, to);
  if (stored.empty()) return {};
  const Tensors own = by_joined_path(tree);
  if (mappings_within(stored, own).size() < stored.size()) return {};
  std::set<Path> old;
  for (const Leaf& leaf : expected_hf(stored, DType::kFloat32)) old.insert(leaf.path);
  const Tensors flat = by_joined_path(to_maxtext(stored, own, std::nullopt).tree);
  const Tree added = to_hf(spelled_apart(to, from), flat, std::nullopt, {}).tree;
  std::erase_if(tree, [&](const Leaf& leaf) { return old.contains(leaf.path); });
  append(tree, added);
  return {old.size(), added.size()};
}

}  // namespace tensorferry
