#include "weights/copies.h"

#include <algorithm>

#include "core/text.h"
#include "engine/compare.h"

namespace tensorferry {
namespace {

using Copies = BoundRecipe::Copies;

}  // namespace

bool copy_differs(const BoundRecipe::Duplicate& copy, const ModelWeights& weights,
                  const Resources& resources) {
  const auto leaf = std::ranges::find(weights.duplicates, Path{{copy.name}}, &Leaf::path);
  return leaf != weights.duplicates.end() &&
         !same_weight(leaf->tensor, weights.model.tensors().at(copy.original), resources);
}

void require_true_duplicates(const ModelWeights& weights, const Resources& resources) {
  for (const BoundRecipe::Duplicate& copy : weights.model.duplicates(Copies::kExact)) {
    if (!copy_differs(copy, weights, resources)) continue;
    throw advise(mismatch("{} differs from {}, which it should repeat", printable(copy.name),
                          printable(copy.original)),
                 {}, printable(copy.fix));
  }
}

std::vector<std::string> differing_copies(const ModelWeights& weights, const Resources& resources) {
  std::vector<std::string> warnings;
  for (const BoundRecipe::Duplicate& copy : weights.model.duplicates(Copies::kMayDiffer)) {
    if (copy_differs(copy, weights, resources))
      warnings.push_back(
          printable(fmt::format("{} differs from {}: {}", copy.name, copy.original, copy.fix)));
  }
  return warnings;
}

void add_copies(const ModelWeights& weights, Tree& exported) {
  for (const auto& copy :
       weights.model.duplicates(weights.record.had_copies ? Copies::kAll : Copies::kExpected)) {
    const auto leaf = std::ranges::find(exported, Path{{copy.original}}, &Leaf::path);
    if (leaf != exported.end()) exported.push_back({{{copy.name}}, leaf->tensor});
  }
}

}  // namespace tensorferry
