#include <algorithm>
#include <set>

#include "core/text.h"
#include "format/hf/quantized.h"
#include "format/peft/reader.h"
#include "maxtext/address.h"
#include "maxtext/paths.h"
#include "recipe/catalog.h"
#include "view/views.h"
#include "weights/export.h"

namespace tensorferry {
namespace {

// Returns what a MaxText weight's path ends with in every wrapping and layout.
std::string ending_of(const Path& path, const LayerKeys& layers) {
  Path keys = unboxed(path);
  if (const std::optional<Address> address = probe([&] { return layers.address_of(keys); })) {
    keys.erase(keys.begin(), keys.begin() + static_cast<std::ptrdiff_t>(address->end));
    if (!keys.empty()) keys[0].text.resize(keys[0].text.size() - address->suffix.size());
    keys.insert(keys.begin(), {"#"});
  }
  return "/" + join(keys);
}

// Returns the endings of the names of pinned tensors.
std::set<std::string> pinned_endings(const Tree& tree, const std::optional<ResolvedModel>& resolved) {
  std::set<std::string> endings;
  // One family may pin a tensor whose name another family has too.
  const bool is_built_in = resolved && resolved->user_recipe.empty();
  for (const auto& recipe :
       is_built_in ? std::vector{resolved->model.shared_recipe()} : builtin_recipes("dtype")) {
    for (const Rule& rule : recipe->rules) {
      if (!rule.dtype) continue;
      for (const auto* names : {&rule.hf, &rule.maxtext}) {
        for (const Expression& name : *names) endings.insert(name.operands.back().source);
      }
    }
  }
  if (!resolved || (is_built_in && resolved->model.recipe().renamings.empty())) return endings;
  const LayerKeys flat;
  BoundRecipe model = resolved->model;
  model.set_multimodal(model.has_tower());
  model.bind_tensors(tree);
  model.detect_choices();
  for (const Mapping& mapping : model.mappings()) {
    if (!mapping.rule->dtype) continue;
    for (const std::string& name : mapping.maxtext)
      endings.insert(ending_of(parse_path(name.substr(name.find('/') + 1)), flat));
    for (const Leaf& leaf : expected_hf({&mapping, 1}, DType::kFloat32))
      endings.insert("/" + lora::plain_name(leaf.path[0].text));
  }
  return endings;
}

// qwix and AQT keep a quantized kernel as `qvalue` beside `scale`.
std::set<Path> quantized_arrays(const Tree& tree) {
  std::set<Path> arrays;
  for (const Leaf& leaf : tree) {
    const auto key = std::ranges::find(leaf.path, "qvalue", &Key::text);
    if (key != leaf.path.end()) arrays.emplace(leaf.path.begin(), key);
  }
  return arrays;
}

}  // namespace

std::optional<DType> requested_dtype(const std::string& name) {
  if (name.empty()) return std::nullopt;
  if (name == "bf16") return DType::kBfloat16;
  if (name == "fp16" || name == "f16") return DType::kFloat16;
  if (name == "fp32" || name == "f32") return DType::kFloat32;
  const std::optional<DType> dtype = find_dtype(name);
  if (dtype && is_wide_float(*dtype) && dtype != DType::kFloat64) return dtype;
  throw invalid("--dtype is bfloat16, float16 or float32, not {}", printable(name));
}

void cast_tree(Tree& tree, DType dtype, const std::optional<ResolvedModel>& resolved) {
  const std::set<std::string> pinned = pinned_endings(tree, resolved);
  const std::set<Path> quantized = quantized_arrays(tree);
  const SharedPattern known = resolved ? resolved->model.recipe().pattern : nullptr;
  const LayerKeys layers =
      probe([&] { return std::optional(LayerKeys::of(tree, known)); }).value_or(LayerKeys());
  const bool has_16_bits = precision_of(tree) == DType::kBfloat16;
  for (Leaf& leaf : tree) {
    if (leaf.kind != Leaf::Kind::kArray || !is_wide_float(leaf.tensor.dtype()) ||
        leaf.tensor.dtype() == dtype) {
      continue;
    }
    const std::string name =
        leaf.path.size() == 1 ? "/" + lora::plain_name(leaf.path[0].text) : ending_of(leaf.path, layers);
    const bool stays =
        (has_16_bits && leaf.tensor.dtype() == DType::kFloat32 && is_known("float32_weights", name)) ||
        is_quantization_scale(leaf.path) || role_of(leaf) == Role::kQuantization ||
        quantized.contains({leaf.path.begin(), std::ranges::find(leaf.path, "scale", &Key::text)}) ||
        std::ranges::any_of(pinned, [&](const std::string& ending) { return name.ends_with(ending); });
    if (!stays) leaf.tensor = cast(leaf.tensor, dtype);
  }
}

}  // namespace tensorferry
