#include "weights/original_checks.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "core/lists.h"
#include "core/text.h"
#include "match/diagnosis.h"
#include "weights/prediction_count.h"

namespace tensorferry {
namespace {

// Files put these before the names in a recipe's `rest`.
constexpr std::array kRestPrefixes{"", "model.", "model.language_model."};

// Describes a layer by the shape of each name below it.
struct LayerShapes {
  std::map<std::string, Shape> shapes;
  std::int64_t expert_values = 0;  // Experts are only counted, since a file may fuse them in one layer alone.

  void add(const Tree& tree, const std::string& marker) {
    for (const Leaf& leaf : tree) {
      const std::string name = join(leaf.path);
      const std::size_t start = name.find(marker);
      if (start == std::string::npos || !leaf.tensor) continue;
      if (fits(name, "*.experts.*")) {
        expert_values += volume(leaf.tensor.shape());
      } else {
        shapes[name.substr(start + marker.size())] = leaf.tensor.shape();
      }
    }
  }
};

std::string misshapen(const std::string& name, const Shape& stored, const std::string& wanted) {
  return fmt::format("its {} has the shape [{}], and its config gives [{}]", printable(name),
                     fmt::join(stored, ", "), printable(wanted));
}

// A tensor that the recipe's `rest` calls for.
struct Described {
  std::string name;
  Value::List shape;  // Null stands for any size.
  const Leaf* stored = nullptr;

  // Returns how the stored tensor differs, or an empty text.
  [[nodiscard]] std::string misfit() const {
    if (stored == nullptr) return fmt::format("it lacks {}, which its config calls for", printable(name));
    const auto allows = [](const Value& wanted, std::int64_t size) {
      return wanted.is_null() || wanted.integer() == size;
    };
    if (std::ranges::equal(shape, stored->tensor.shape(), allows)) return "";
    const auto sizes = mapped(shape, [](const Value& size) { return size.is_null() ? "any" : size.json(); });
    return misshapen(join(stored->path), stored->tensor.shape(), fmt::to_string(fmt::join(sizes, ", ")));
  }
};

void for_each_described(const ModelWeights& theirs, const RestOfModel& rest,
                        const std::function<void(const Described&)>& action) {
  Tree stored = theirs.found.tree;
  std::map<std::string, const Leaf*> by_name;
  for (const auto& [part, tree] : rest.parts()) {
    append(stored, tree);
    for (const Leaf& leaf : tree) {
      const std::string name = join(leaf.path);
      for (const std::string_view prefix : kRestPrefixes) {
        if (name.starts_with(prefix)) by_name.emplace(name.substr(prefix.size()), &leaf);
      }
    }
  }
  BoundRecipe model = theirs.model;
  model.bind_tensors(stored);
  model.for_each_rest_tensor([&](const std::string& name, const Value::List& shape) {
    const auto found = by_name.find(name);
    action({name, shape, found == by_name.end() ? nullptr : found->second});
  });
}

}  // namespace

std::string differing_tower(const Value& ours, const Value& theirs, bool holds_tower) {
  if (ours["model_type"] != theirs["model_type"]) return "model_type";
  for (const auto& [key, value] : theirs.map()) {
    if (!key.ends_with("_config") || key == "text_config" || is_known("quantization_fields", key)) continue;
    if (value.is_true() != ours[key].is_true()) return key;
    if (!value.is_true()) continue;
    if (value["text_config"].is_true() && key == "thinker_config") {
      const Value::Map same_type{{"model_type", value["model_type"]}};
      if (const std::string field = differing_tower(ours[key].merged(same_type), value, holds_tower);
          !field.empty())
        return fmt::format("{}.{}", key, field);
      continue;
    }
    if (holds_tower) continue;
    // Saving a config again adds the defaults, and may change the dtype and the names of its classes.
    for (const auto& [field, setting] : value.map()) {
      const Value own = ours[key][field];
      if (setting.text() == nullptr && !setting.is_null() && !own.is_null() && own != setting)
        return fmt::format("{}.{}", key, field);
    }
  }
  return "";
}

std::string differing_text_model(const ModelWeights& theirs, BoundRecipe model) {
  if (model.config() == theirs.model.config()) return "";
  const auto layers_of = [&](BoundRecipe each) {
    each.choose(theirs.model.choices());
    each.set_multimodal(false);
    each.bind_tensors({});
    std::vector<Mapping> mappings = each.mappings();
    std::erase_if(mappings, [](const Mapping& mapping) { return mapping.sizes.contains("vocab"); });
    return expected_hf(mappings, DType::kBfloat16);
  };
  const Tree found = layers_of(theirs.model);
  const Tree wanted = layers_of(std::move(model));
  const Match fit = match(found, wanted);
  return fit.ok() ? "" : first_line(diagnose(found, wanted, fit).error());
}

std::string misfit_of_prediction_layer(const ModelWeights& theirs, const RestOfModel& rest) {
  const Value layer = theirs.model.variable("left_out_layer");
  if (!layer.is_true()) return "";
  const std::string prefix = layer.plain() + ".";
  LayerShapes found;
  for (const auto& [part, tree] : rest.parts()) found.add(tree, prefix);
  if (found.shapes.empty()) return "";
  LayerShapes wanted;
  std::int64_t most_shared = 0;
  for (std::int64_t number = 0; number < theirs.model.plan().layers; ++number) {
    LayerShapes each;
    each.add(theirs.found.tree, fmt::format("model.layers.{}.", number));
    const std::int64_t shared = std::ranges::count_if(
        each.shapes, [&](const auto& entry) { return found.shapes.contains(entry.first); });
    if (shared <= most_shared) continue;
    most_shared = shared;
    wanted = std::move(each);
  }
  // Some files keep a few tensors of a prediction layer, and not the layer itself.
  if (2 * most_shared <= std::ssize(wanted.shapes)) return "";
  for (const auto& [name, shape] : wanted.shapes) {
    const auto stored = found.shapes.find(name);
    if (stored == found.shapes.end()) return "its prediction layer lacks " + printable(prefix + name);
    if (stored->second != shape)
      return misshapen(prefix + name, stored->second, fmt::to_string(fmt::join(shape, ", ")));
  }
  if (found.expert_values == wanted.expert_values) return "";
  return fmt::format("the experts of its {} have {} values, and its config gives {}",
                     printable(layer.plain()), found.expert_values, wanted.expert_values);
}

std::string misfit_of_rest(const ModelWeights& theirs, const RestOfModel& rest) {
  for (const auto& [part, tree] : rest.parts()) {
    for (const Leaf& leaf : tree) {
      if (join(leaf.path).ends_with(".weight") && !is_wide_float(leaf.tensor.dtype()))
        return fmt::format("its {} is {}, and has no scales", printable(leaf.path),
                           name_of(leaf.tensor.dtype()));
    }
  }
  std::string misfit;
  const std::optional<Error> refusal = refusal_of([&] {
    for_each_described(theirs, rest, [&](const Described& tensor) {
      if (misfit.empty()) misfit = tensor.misfit();
    });
  });
  return refusal ? first_line(*refusal) : misfit;
}

std::vector<std::string> undescribed_parts(const ModelWeights& theirs, const RestOfModel& rest) {
  std::set<Path> described;
  for (const Leaf& leaf : theirs.expected()) described.insert(leaf.path);
  std::ignore = refusal_of([&] {
    for_each_described(theirs, rest, [&](const Described& tensor) {
      if (tensor.stored != nullptr) described.insert(tensor.stored->path);
    });
  });
  std::vector<std::string> parts;
  for (const auto& [part, tree] : rest.parts()) {
    if (std::ranges::none_of(tree, [&](const Leaf& leaf) { return described.contains(leaf.path); }))
      parts.push_back(part);
  }
  return parts;
}

void require_no_stray_prediction(const ModelWeights& theirs) {
  for (const std::size_t i : theirs.fit.surplus) {
    const std::string name = join(theirs.found.tree[i].path);
    if (is_in_next_layer(name, theirs.model) || is_known("prediction_tensors", name))
      throw mismatch("{} belongs to a prediction layer that lacks other tensors", printable(name));
  }
}

void require_same_vocabulary(const Leaf& taken, const ModelWeights& theirs, const ModelWeights& weights) {
  const Value before = theirs.model.variable("vocab");
  const Value now = weights.model.variable("vocab");
  if (before == now || !is_known("token_tables", join(taken.path)) || taken.tensor.rank() == 0 ||
      Value(taken.tensor.shape()[0]) != before)
    return;
  throw advise(mismatch("the original's {} has {} rows, and this model has {} tokens", printable(taken.path),
                        before.plain(), now.plain()),
               {},
               "export the text model alone with --text-only; or export it whole first, and then pass that "
               "to --vocab-size");
}

}  // namespace tensorferry
