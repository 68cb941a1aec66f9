#include "weights/cast.h"

#include <algorithm>
#include <set>

#include "format/hf/quantized.h"
#include "maxtext/paths.h"
#include "recipe/catalog.h"
#include "view/views.h"

namespace tensorferry {
namespace {

// What the names of pinned tensors end in, whatever their prefix, wrapping and layout.
std::set<std::string> pinned_endings() {
  std::set<std::string> endings;
  for (const auto& recipe : builtin_recipes("dtype")) {
    for (const Rule& rule : recipe->rules) {
      if (!rule.dtype) continue;
      for (const auto* names : {&rule.hf, &rule.maxtext}) {
        for (const Expression& name : *names) endings.insert(name.operands.back().source);
      }
    }
  }
  return endings;
}

// qwix and AQT keep a packed kernel as `qvalue` beside `scale`.
std::set<Path> quantized_arrays(const Tree& tree) {
  std::set<Path> arrays;
  for (const Leaf& leaf : tree) {
    const auto key = std::ranges::find(leaf.path, "qvalue", &Key::text);
    if (key != leaf.path.end()) arrays.emplace(leaf.path.begin(), key);
  }
  return arrays;
}

}  // namespace

void recast(Tree& tree, DType dtype) {
  const std::set<std::string> pinned = pinned_endings();
  const std::set<Path> quantized = quantized_arrays(tree);
  for (Leaf& leaf : tree) {
    if (leaf.kind != Leaf::Kind::kArray || !is_wide_float(leaf.tensor.dtype()) ||
        leaf.tensor.dtype() == dtype) {
      continue;
    }
    std::string name = join(leaf.path);
    if (name.ends_with("/value")) name.resize(name.rfind('/'));
    const bool stays =
        is_quantization_scale(leaf.path) || role_of(leaf) == Role::kQuantization ||
        quantized.contains({leaf.path.begin(), std::ranges::find(leaf.path, "scale", &Key::text)}) ||
        std::ranges::any_of(pinned, [&](const std::string& ending) { return name.ends_with(ending); });
    if (!stays) leaf.tensor = cast(leaf.tensor, dtype);
  }
}

}  // namespace tensorferry
