#include "weights/original_checks.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "core/text.h"
#include "match/diagnosis.h"

namespace tensorferry {
namespace {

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
    if (stored->second != shape) {
      return fmt::format("its {} has the shape [{}], and its config gives [{}]", printable(prefix + name),
                         fmt::join(stored->second, ", "), fmt::join(shape, ", "));
    }
  }
  if (found.expert_values == wanted.expert_values) return "";
  return fmt::format("the experts of its {} have {} values, and its config gives {}",
                     printable(layer.plain()), found.expert_values, wanted.expert_values);
}

std::string misfit_of_tower(const ModelWeights& theirs, const RestOfModel& rest) {
  std::int64_t depth = 0;
  for (const Value& field : known("tower_depths"))
    depth = theirs.model.config()["vision_config"][field.plain()].integer().value_or(depth);
  Tree tower;
  for (const auto& [part, tree] : rest.parts()) {
    if (is_known("tower_tensors", part)) append(tower, tree);
  }
  LayerShapes first;
  for (std::int64_t number = 0; number < depth && !tower.empty(); ++number) {
    LayerShapes block;
    for (const Value& list : known("tower_blocks"))
      block.add(tower, fmt::format(".{}.{}.", list.plain(), number));
    if (block.shapes.empty())
      return fmt::format("its vision tower lacks block {} of the {} that its config states", number, depth);
    if (number == 0) first = block;
    std::vector<std::pair<std::string, Shape>> odd;
    std::ranges::set_symmetric_difference(first.shapes, block.shapes, std::back_inserter(odd));
    if (!odd.empty())
      return fmt::format("blocks 0 and {} of its vision tower differ in {}", number,
                         printable(odd.front().first));
  }
  return "";
}

}  // namespace tensorferry
