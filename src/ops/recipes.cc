#include "tensorferry/recipes.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "recipe/catalog.h"

namespace tensorferry {

std::vector<RecipeInfo> list_recipes() {
  std::vector<RecipeInfo> infos;
  for (const auto& recipe : builtin_recipes()) {
    RecipeInfo& info = infos.emplace_back(RecipeInfo{recipe->name, recipe->summary, recipe->model_types, {}});
    for (const auto& [name, config] : recipe->models) {
      if (config.text() == nullptr) info.models.push_back(name);
    }
  }
  return infos;
}

std::string recipe_text(const std::string& name) {
  if (const auto text = builtin_file(name)) return std::string(*text);
  for (const RecipeInfo& info : list_recipes()) {
    if (std::ranges::count(info.models, name) + std::ranges::count(info.model_types, name) > 0)
      return recipe_text(info.name);
  }
  throw invalid("there is no recipe named {}; {}", printable(name), suggest(name, builtin_names()));
}

}  // namespace tensorferry
