#include "recipe/catalog.h"

#include <pthread.h>

#include <algorithm>
#include <mutex>

#include "core/embedded.h"
#include "core/error.h"
#include "core/knowledge.h"
#include "core/text.h"

namespace tensorferry {
namespace {

constexpr std::string_view kEnding = ".yaml";

bool is_recipe_file(std::string_view path) {
  return !is_among(path, {"layers.yaml", "libraries.yaml", "sources.yaml"});
}

std::mutex parsing;
// A fork waits for the mutex, so that the child does not inherit it locked.
[[maybe_unused]] const int kParsingAtFork =
    ::pthread_atfork([] { parsing.lock(); }, [] { parsing.unlock(); }, [] { parsing.unlock(); });

// This matches whole words, because parsing a recipe takes milliseconds and most names occur inside others.
bool has_word(std::string_view text, std::string_view word) {
  constexpr std::string_view kSpace = " \n[]{},:";
  for (std::size_t at = text.find(word, 1); at != std::string_view::npos; at = text.find(word, at + 1)) {
    if (kSpace.find(text[at - 1]) != std::string_view::npos &&
        text.find_first_of(kSpace, at) == at + word.size())
      return true;
  }
  return false;
}

Error unknown_model(const std::string& model, std::span<const std::shared_ptr<const Recipe>> recipes) {
  std::vector<std::string> known;
  for (const auto& recipe : recipes) {
    for (const auto& [name, config] : recipe->models) {
      if (config.text() == nullptr) known.push_back(name);
    }
  }
  return advise(invalid("there is no model named {}; {}", printable(model), suggest(model, known)), "",
                "for a size that has no name, pass its config.json with --config");
}

}  // namespace

std::vector<std::string> builtin_names() {
  std::vector<std::string> names;
  for (const auto& [path, text] : embedded_files()) {
    if (is_recipe_file(path)) names.emplace_back(path.substr(0, path.size() - kEnding.size()));
  }
  std::ranges::sort(names);
  return names;
}

std::optional<std::string_view> builtin_file(const std::string& name) {
  const auto found = embedded_files().find(name + std::string(kEnding));
  if (found == embedded_files().end() || !is_recipe_file(found->first)) return std::nullopt;
  return found->second;
}

std::vector<std::shared_ptr<const Recipe>> builtin_recipes(std::string_view word) {
  static std::map<std::string, std::shared_ptr<const Recipe>> parsed;
  const std::scoped_lock lock(parsing);
  std::vector<std::shared_ptr<const Recipe>> recipes;
  for (const std::string& name : builtin_names()) {
    const std::string file = name + std::string(kEnding);
    const std::string_view text = embedded_files().at(file);
    if (name.find('/') != std::string::npos || (!word.empty() && !has_word(text, word))) continue;
    std::shared_ptr<const Recipe>& recipe = parsed[name];
    if (!recipe) recipe = std::make_shared<const Recipe>(parse_recipe(text, file));
    recipes.push_back(recipe);
  }
  return recipes;
}

std::shared_ptr<const Recipe> recipe_of_type(const std::string& model_type) {
  for (const auto& recipe : builtin_recipes(model_type)) {
    if (std::ranges::count(recipe->model_types, model_type) > 0) return recipe;
  }
  std::vector<std::string> known;
  for (const auto& recipe : builtin_recipes())
    std::ranges::copy(recipe->model_types, std::back_inserter(known));
  throw advise(invalid("no recipe covers the model_type {}; those that have one are {}",
                       printable(model_type), listed(known, known.size())),
               "", "write a recipe (docs/recipes.md) and pass it with --recipe");
}

std::shared_ptr<const Recipe> recipe_of_model(const std::string& model) {
  for (const auto& recipe : builtin_recipes(model)) {
    if (recipe->models.contains(model)) return recipe;
  }
  for (const Value& entry : known("uncovered_models")) {
    if (std::ranges::none_of(entry["names"].list(), [&](const Value& name) { return name.plain() == model; }))
      continue;
    throw advise(invalid("no recipe covers {}: {}", printable(model), entry["reason"].plain()), "",
                 "write a recipe (docs/recipes.md) and pass it with --recipe, or keep the tree as it is with "
                 "--to orbax");
  }
  throw unknown_model(model, builtin_recipes());
}

Value preset_config(const Recipe& recipe, const std::string& model) {
  const auto found = recipe.models.find(model);
  if (found == recipe.models.end()) throw unknown_model(model, {{std::make_shared<const Recipe>(recipe)}});
  const Value& fields = found->second;
  if (fields.text() != nullptr) {
    throw invalid("the recipe {} does not cover {}: {}", printable(recipe.name), printable(model),
                  printable(*fields.text()));
  }
  Value::Map base = recipe.defaults;
  if (!fields["text_config"].is_null()) base = {{"text_config", recipe.defaults}};
  if (!recipe.model_types.empty()) base["model_type"] = recipe.model_types[0];
  base["torch_dtype"] = "bfloat16";
  return Value(base).merged(fields);
}

}  // namespace tensorferry
