#include "weights/resolve.h"

#include <algorithm>
#include <boost/algorithm/string/erase.hpp>

#include "core/error.h"
#include "core/model_limits.h"
#include "core/text.h"
#include "format/any/open.h"
#include "format/hf/config.h"
#include "format/model_files.h"
#include "recipe/advice.h"
#include "recipe/catalog.h"

namespace tensorferry {
namespace {

constexpr std::string_view kChoice = "choice.";
constexpr std::string_view kOddDType = "dtype.";

std::shared_ptr<const Recipe> builtin_recipe(const Value& config, const Location& file,
                                             const std::string& model) {
  const Value type = config["model_type"];
  if (type.text() == nullptr) {
    if (!model.empty()) return recipe_of_model(model);
    throw advise(invalid("{} has no model_type", file.shown()), "it is not a config that transformers wrote",
                 "say which family it is with --model or --recipe");
  }
  std::shared_ptr<const Recipe> recipe = recipe_of_type(*type.text());
  if (!model.empty() && !recipe->models.contains(model)) {
    throw invalid("--model {} is of the family {}, but {} is of the family {}", printable(model),
                  recipe_of_model(model)->name, file.shown(), recipe->name);
  }
  return recipe;
}

// Those beside a config.json, or those that a converted checkpoint carries.
ModelFiles named_files(const Location& named) {
  if (named.is_folder() && !(named / kConfigFile).stat()) {
    try {
      ModelFiles carried = open_checkpoint(named).files;
      if (carried.contains(kConfigFile)) return carried;
    } catch (const Error&) {
      // What the user needs to hear is that config.json is missing.
    }
  }
  const Location file = named.is_folder() ? named / kConfigFile : named;
  ModelFiles files = file.name() == kConfigFile ? find_model_files(file.parent()) : ModelFiles();
  if (const RejectedFile* config = files.rejection_of(kConfigFile)) throw invalid("{}", config->message);
  files[kConfigFile] = file;
  return files;
}

Value own_quantization(const Checkpoint& checkpoint, const Value& config) {
  const auto file = checkpoint.files.find(kConfigFile);
  try {
    if (file != checkpoint.files.end()) {
      Value own = quantization_of(parse_config(read_config(file->second), kConfigFile));
      if (!own.is_null()) return own;
    }
  } catch (const Error&) {
    // A broken config.json is a good reason to have named another.
  }
  return quantization_of(config);
}

}  // namespace

Error no_config(const Checkpoint& checkpoint) {
  if (const RejectedFile* config = checkpoint.files.rejection_of(kConfigFile))
    return invalid("{}", config->message);
  const Location& file = checkpoint.location;
  // A tree in memory has no store.
  if (file.store && file.is_file() && (file.parent() / kConfigFile).is_file()) {
    return advise(invalid("one file is read without the config.json and the shards beside it"), "",
                  fmt::format("give the folder {}, or name the config with --config", file.parent().shown()));
  }
  return advise(
      invalid("it has no config.json, so nothing says which model it is"), "",
      fmt::format(
          "pass --config with the model's config.json or its folder, or --model with its MaxText name "
          "(`tensorferry recipes` lists them){}",
          kOrCopy));
}

Error failure(std::string_view verb, const Location& checkpoint, const Error& error) {
  std::string message = error.what();
  if (verb != "convert") boost::erase_all(message, kOrCopy);
  return about(fmt::format("cannot {} {}", verb, checkpoint.shown()), {error.kind(), message});
}

std::string read_config(const Location& file) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";  // transformers refuses a config that has one
  const std::string text = file.read(kMaxConfigBytes);
  return text.substr(text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0);
}

std::vector<std::string> flaws_of(const ModelFiles& files) {
  constexpr std::int64_t kMostPointerBytes = 200;
  std::vector<std::string> flaws;
  for (const RejectedFile& file : files.rejected) {
    if (file.is_damage) flaws.push_back(file.message);
  }
  for (const auto& [name, file] : files) {
    try {
      if (name == kConfigFile) {
        std::ignore = parse_config(read_config(file), file.shown());
      } else if (file.stat().value_or(Entry()).size <= kMostPointerBytes &&
                 file.read(kMostPointerBytes).starts_with("version https://git-lfs")) {
        flaws.push_back(file.shown() + " is a Git LFS pointer: fetch the file with `git lfs pull`");
      }
    } catch (const Error& error) {
      if (error.kind() == Error::Kind::kIo || error.kind() == Error::Kind::kCancelled) throw;
      flaws.push_back(first_line(error));
    }
  }
  return flaws;
}

ResolvedModel require_model(const Checkpoint& checkpoint, const ModelOptions& options, Prefer prefer,
                            const std::optional<std::string>& edited) {
  std::string user_recipe = ConversionRecord::read(checkpoint.provenance).user_recipe;
  std::string recipe_name = "the recipe that the checkpoint carries";
  if (!options.recipe.empty()) {
    const Location file = locate(options.recipe);
    user_recipe = file.read(kMaxRecipeBytes);
    recipe_name = file.shown();
  }
  std::shared_ptr<const Recipe> recipe;
  if (!user_recipe.empty() || !options.recipe.empty()) {
    recipe = std::make_shared<const Recipe>(parse_recipe(user_recipe, recipe_name));
  }

  ModelFiles files = checkpoint.files;
  if (!options.config.empty()) {
    files = named_files(locate(options.config));
    files.merge(checkpoint.files);
  } else if (prefer == Prefer::kNamed && !options.model.empty()) {
    files.erase(kConfigFile);
  }

  Value config;
  std::string text;
  const auto file = files.find(kConfigFile);
  if (file != files.end()) {
    text = read_config(file->second);
    config = parse_config(text, file->second.shown());
    if (!recipe) recipe = builtin_recipe(config, file->second, options.model);
    // The name may be mistyped, or one that is refused.
    if (!options.model.empty() && !recipe->models.empty())
      static_cast<void>(preset_config(*recipe, options.model));
  } else if (!options.model.empty()) {
    if (!recipe) recipe = recipe_of_model(options.model);
    config = preset_config(*recipe, options.model);
    text = config_text(config);
  } else {
    throw no_config(checkpoint);
  }

  if (edited) config = parse_config(text = *edited, kConfigFile);

  ResolvedModel resolved{BoundRecipe(recipe, config),
                         std::move(text),
                         file != files.end() && options.config.empty(),
                         files,
                         std::move(user_recipe),
                         edited ? quantization_of(config) : own_quantization(checkpoint, config)};
  if (!resolved.user_recipe.empty() && options.recipe.empty()) {
    resolved.notes.push_back(fmt::format("used the recipe {}, which the checkpoint carries", recipe->name));
  }
  if (!options.model.empty()) resolved.model.scope().set("model", options.model);
  if (const std::string type = config["model_type"].plain();
      std::ranges::count(recipe->model_types, type) == 0) {
    resolved.notes.push_back(
        fmt::format("the recipe {} is used for the model_type {}, which it does not list",
                    printable(recipe->name), printable(type)));
  }
  return resolved;
}

std::optional<ResolvedModel> model_if_known(const Checkpoint& checkpoint, const ModelOptions& options,
                                            const std::optional<std::string>& edited) {
  try {
    return require_model(checkpoint, options, Prefer::kCarried, edited);
  } catch (const Error& error) {
    const bool is_named = !options.config.empty() || !options.model.empty() || !options.recipe.empty();
    if (is_named || error.kind() == Error::Kind::kIo || error.kind() == Error::Kind::kCancelled) throw;
    return std::nullopt;
  }
}

ConversionRecord ConversionRecord::read(const Provenance& provenance) {
  ConversionRecord record;
  for (const auto& [key, value] : provenance) {
    const std::optional<DType> dtype = find_dtype(value);
    const bool is_float = dtype && is_wide_float(*dtype);
    if (key == "family") record.family = value;
    if (key == "recipe") record.user_recipe = value;
    if (key == "multimodal") record.multimodal = true;
    if (key == "complete") record.complete = true;
    if (key == "had_copies") record.had_copies = true;
    if (key == "rounded") record.rounded = true;
    if (key == "dtype" && is_float) record.dtype = dtype;
    if (key.starts_with(kChoice)) record.choices[key.substr(kChoice.size())] = value;
    if (key.starts_with(kOddDType) && is_float) record.odd_dtypes[key.substr(kOddDType.size())] = *dtype;
  }
  return record;
}

Provenance ConversionRecord::write() const {
  Provenance provenance;
  if (!family.empty()) provenance["family"] = family;
  if (!user_recipe.empty()) provenance["recipe"] = user_recipe;
  if (multimodal) provenance["multimodal"] = "true";
  if (complete) provenance["complete"] = "true";
  if (had_copies) provenance["had_copies"] = "true";
  if (rounded) provenance["rounded"] = "true";
  if (dtype) provenance["dtype"] = name_of(*dtype);
  for (const auto& [name, form] : choices) provenance[std::string(kChoice) + name] = form;
  for (const auto& [name, odd] : odd_dtypes) provenance[std::string(kOddDType) + name] = name_of(odd);
  return provenance;
}

}  // namespace tensorferry
