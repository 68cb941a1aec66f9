// Finds the built-in recipes.
#pragma once
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "recipe/recipe.h"

namespace tensorferry {

// A file's name is its path below recipes/ without the extension, such as "blocks/attention".
[[nodiscard]] std::vector<std::string> builtin_names();
[[nodiscard]] std::optional<std::string_view> builtin_file(const std::string& name);

// Returns the families, sorted by name. With a `word`, it parses only those whose own file contains it.
[[nodiscard]] std::vector<std::shared_ptr<const Recipe>> builtin_recipes(std::string_view word = "");

// These throw an Error that suggests near matches if there is no such recipe.
[[nodiscard]] std::shared_ptr<const Recipe> recipe_of_type(const std::string& model_type);
[[nodiscard]] std::shared_ptr<const Recipe> recipe_of_model(const std::string& model);

// Returns the config.json of one of `recipe`'s models. Throws Error if the recipe lacks or refuses that
// model.
[[nodiscard]] Value preset_config(const Recipe& recipe, const std::string& model);

}  // namespace tensorferry
