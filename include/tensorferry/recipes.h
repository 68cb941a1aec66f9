// Lists the model families that are built in. docs/recipes.md describes the language that they are written
// in.
#pragma once
#include <string>
#include <vector>

namespace tensorferry {

struct RecipeInfo {
  std::string name;
  std::string summary;
  std::vector<std::string> model_types;  // the values of config.json's `model_type` that it serves
  std::vector<std::string> models;       // the names that ModelOptions::model takes
};

// Returns the built-in recipes, sorted by name.
[[nodiscard]] std::vector<RecipeInfo> list_recipes();

// Returns the file of a family, or of a block that families include ("blocks/attention"). A model's name
// gives the file of its family. Throws Error, with near matches, for an unknown name.
[[nodiscard]] std::string recipe_text(const std::string& name);

// Returns one JSON object, whose `recipes` is the list.
[[nodiscard]] std::string to_json(const std::vector<RecipeInfo>& recipes);

}  // namespace tensorferry
