#include "weights/constants.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "engine/compare.h"
#include "view/gather.h"
#include "view/views.h"

namespace tensorferry {

Tree constants_of(const BoundRecipe& model) {
  const Value constants = model.variable("constants");
  const auto wrong = [&] {
    return invalid("{}: each of `constants` is a name and a list of whole numbers",
                   model.recipe().let.at("constants").where);
  };
  return mapped(constants.list(), [&](const Value& entry) {
    if (entry.list().size() != 2 || entry.list()[1].list().empty()) throw wrong();
    const auto values = mapped(entry.list()[1].list(), [&](const Value& value) {
      // Value::integer() stops at 2^53.
      if (const std::optional<std::int64_t> integer = parse_index(value.json())) return *integer;
      throw wrong();
    });
    return Leaf{{{model.respelled(entry.list()[0].plain())}},
                literal(DType::kInt64, {std::ssize(values)}, std::as_bytes(std::span(values)))};
  });
}

void set_constants_aside(ModelWeights& weights) {
  Tree& tree = weights.found.tree;
  for (const Leaf& constant : constants_of(weights.model)) {
    const auto leaf = std::ranges::find(tree, constant.path, &Leaf::path);
    if (leaf == tree.end() || !leaf->tensor) continue;
    weights.findings.left_out.push_back({join(leaf->path), "constants, which follow from the config"});
    weights.duplicates.push_back(std::move(*leaf));
    tree.erase(leaf);
  }
}

void require_true_constants(const ModelWeights& weights, const Resources& resources) {
  if (weights.naming != Naming::kHuggingFace) return;
  for (const Leaf& constant : constants_of(weights.model)) {
    const auto leaf = std::ranges::find(weights.duplicates, constant.path, &Leaf::path);
    if (leaf == weights.duplicates.end() ||
        (leaf->tensor.dtype() == DType::kInt64 && leaf->tensor.shape() == constant.tensor.shape() &&
         std::ranges::equal(read_tensor(leaf->tensor), read_tensor(constant.tensor))))
      continue;
    throw advise(mismatch("{} does not hold the values that follow from the config, which MaxText would use",
                          printable(leaf->path)),
                 "the config is not the one that the model was made with, or the tensor was cast");
  }
  for (const Mapping& mapping : weights.mappings) {
    if (!mapping.rule->cuts || mapping.padded == 0) continue;
    const Tensor& whole = weights.model.tensors().at(mapping.hf_name(0, 0));
    if (whole.shape()[0] <= mapping.padded) continue;
    const Tensor rest = slice(whole, 0, mapping.padded, whole.shape()[0]);
    if (same_weight(rest, zeros(rest.dtype(), rest.shape()), resources)) continue;
    throw mismatch("{} has values past its first {}, where MaxText has no place and expects zeros",
                   printable(mapping.hf_name(0, 0)), counted(mapping.padded, "row"));
  }
}

}  // namespace tensorferry
