// Finds the built-in recipes.
#pragma once
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "recipe/recipe.h"

namespace tensorferry {

// Files go by their path below recipes/, with no ending: "llama", "blocks/attention".
[[nodiscard]] std::vector<std::string> builtin_names();
[[nodiscard]] std::optional<std::string_view> builtin_file(const std::string& name);

// The families, sorted by name. With a `word`, only those whose own file has it are parsed.
[[nodiscard]] std::vector<std::shared_ptr<const Recipe>> builtin_recipes(std::string_view word = "");

// These throw Error, with near matches, if there is none.
[[nodiscard]] std::shared_ptr<const Recipe> recipe_of_type(const std::string& model_type);
[[nodiscard]] std::shared_ptr<const Recipe> recipe_of_model(const std::string& model);

// The config.json of one of `recipe`'s models. Throws Error if it has none of that name, or refuses it.
[[nodiscard]] Value preset_config(const Recipe& recipe, const std::string& model);

}  // namespace tensorferry
