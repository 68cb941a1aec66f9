// Reads a recipe's `layers`: the pattern, which is the same for every size, and the numbers of one model.
#pragma once
#include "maxtext/layers.h"
#include "recipe/recipe.h"
#include "recipe/scope.h"
#include "recipe/yaml.h"

namespace tensorferry {

// `inherited` is the pattern of the files that are included, or null. Throws Error, with the line.
[[nodiscard]] std::shared_ptr<const LayerPattern> read_pattern(const Yaml& section,
                                                               std::shared_ptr<const LayerPattern> inherited);

// Returns the name that Recipe::layers has for a key of the section, or "" if the key holds no expression.
[[nodiscard]] std::string plan_field(std::string_view key);

[[nodiscard]] LayerPlan evaluate_plan(const Recipe& recipe, Scope& scope);

}  // namespace tensorferry
