#include "weights/resolve.h"

#include <algorithm>

#include "core/model_limits.h"
#include "core/text.h"
#include "format/any/open.h"
#include "format/orbax/steps.h"
#include "format/sidecar.h"
#include "recipe/catalog.h"
#include "store/extent.h"
#include "weights/tokenizer_files.h"

namespace tensorferry {
namespace {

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

// Reads a file that the caller has named. A flaw in such a file must not count as damage to the checkpoint,
// or a restore would give up an intact step for an older one.
template <class Read>
auto read_argument(const Read& read) try {
  return with_second_read(read);
} catch (const Error& error) {
  if (error.kind() != Error::Kind::kDamaged) throw;
  throw with_kind(Error::Kind::kInvalid, error);
}

// Returns the files beside a config.json, or those that a converted checkpoint carries.
ModelFiles named_files(const Location& named) {
  if (named.is_folder() && !(named / kConfigFile).stat()) {
    // If it is not a checkpoint either, the error should say that config.json is missing.
    ModelFiles carried = probe([&] { return open_checkpoint(named).files; });
    if (carried.contains(kConfigFile)) return carried;
  }
  const Location file = named.is_folder() ? named / kConfigFile : named;
  ModelFiles files = file.name() == kConfigFile ? find_model_files(file.parent()) : ModelFiles();
  if (const RejectedFile* config = files.rejection_of(kConfigFile)) throw invalid("{}", config->message);
  files[kConfigFile] = file;
  return files;
}

// A run's steps know which model was trained, and a config of its base does not.
bool keeps_run_config(const Checkpoint& checkpoint, const std::shared_ptr<const Recipe>& recipe,
                      const Value& named) {
  if (ConversionRecord::read(checkpoint.provenance).run_flags.empty() ||
      !checkpoint.files.contains(kConfigFile))
    return false;
  return !computes_same(BoundRecipe(recipe, named), load_config(checkpoint.files.at(kConfigFile)));
}

// Stock MaxText may have continued a run whose earlier steps record their model.
void require_config_of_run(const Checkpoint& checkpoint, const std::shared_ptr<const Recipe>& recipe,
                           const Value& named) {
  if (!checkpoint.step || !checkpoint.provenance.empty() || checkpoint.files.contains(kConfigFile)) return;
  const auto steps = orbax::list_steps(checkpoint.step_folder.parent()).finished;
  for (auto step = std::make_reverse_iterator(steps.lower_bound(*checkpoint.step)); step != steps.rend();
       ++step) {
    const auto is_ours = [&](const Entry& item) {
      return item.is_folder && (step->second / item.name / kSidecarFile).is_file();
    };
    if (std::ranges::none_of(step->second.list(), is_ours)) continue;
    const Checkpoint earlier = probe([&] { return open_checkpoint(step->second); });
    if (!probe([&] { return keeps_run_config(earlier, recipe, named); })) return;
    throw advise(mismatch("step {} of its run records another model than --config describes", step->first),
                 {},
                 fmt::format("pass --config {}, or, if the model has changed since, add --allow mismatch",
                             printable(shell_word(step->second.path))));
  }
}

}  // namespace

std::optional<Location> named_folder(const std::string& path) {
  if (path.empty()) return std::nullopt;
  Location where = locate(path);
  if (where.name() == kConfigFile) where = where.parent();
  if (where.name() == kCarriedFolder && (where.parent() / kSidecarFile).is_file()) where = where.parent();
  return where.is_folder() ? std::optional(where) : std::nullopt;
}

std::optional<Checkpoint> named_checkpoint(const std::string& path) {
  const std::optional<Location> folder = named_folder(path);
  return folder ? probe([&] { return std::optional(open_checkpoint(*folder)); }) : std::nullopt;
}

Value own_quantization(const Checkpoint& checkpoint, const Value& config) {
  // The checkpoint's own config.json may be broken, which is one reason to name another.
  for (const char* name : {kConfigFile, "hf_quant_config.json"}) {
    if (!checkpoint.files.contains(name)) continue;
    Value own = quantization_of(probe([&] { return load_config(checkpoint.files.at(name)); }));
    if (!own.is_null()) return own;
  }
  return quantization_of(config);
}

bool computes_same(const BoundRecipe& model, const Value& config) {
  const BoundRecipe own(model.shared_recipe(), model.config());
  BoundRecipe other(model.shared_recipe(), config);
  return probe([&] {
    other.choose(own.hidden_choices());
    return own.arguments() == other.arguments() && own.inexact() == other.inexact();
  });
}

Evidence evidence_of(const Checkpoint& checkpoint) {
  return {&checkpoint.tree, checkpoint.maker, checkpoint.files.all_names()};
}

Error no_config(const Checkpoint& checkpoint) {
  if (const RejectedFile* config = checkpoint.files.rejection_of(kConfigFile))
    return invalid("{}", config->message);
  const Location& file = checkpoint.location;
  // A tree in memory has no store.
  if (file.store && file.is_file() && (file.parent() / kConfigFile).is_file()) {
    return advise(invalid("one file is read without the config.json and the shards beside it"), "",
                  fmt::format("give the folder {}, or name the config with --config", file.parent().shown()));
  }
  return with_known_cause(
      advise(invalid("it has no config.json, so nothing says which model it is"), "",
             "pass --config with the model's config.json or its folder, or --model with its MaxText name "
             "(`tensorferry recipes` lists them)"),
      evidence_of(checkpoint));
}

Error failure(std::string_view verb, const Location& checkpoint, const Error& error) {
  return about(fmt::format("cannot {} {}", verb, checkpoint.shown()), error);
}

std::vector<std::string> flaws_of(const ModelFiles& files) {
  std::vector<std::string> flaws;
  for (const RejectedFile& file : files.rejected) {
    if (file.is_damage) flaws.push_back(file.message);
  }
  for (const auto& entry : files) {
    const Location& file = entry.second;
    const std::optional<Error> flaw = refusal_of([&] {
      if (entry.first == kConfigFile) {
        std::ignore = load_config(file);
      } else if (holds_lfs_pointer(file)) {
        throw invalid("{} is a Git LFS pointer: fetch the file with `git lfs pull`", file.shown());
      }
    });
    if (flaw) flaws.push_back(first_line(*flaw));
  }
  return flaws;
}

ResolvedModel require_model(const Checkpoint& checkpoint, const ModelOptions& options, Prefer prefer,
                            const std::optional<std::string>& edited) {
  const ConversionRecord record = ConversionRecord::read(checkpoint.provenance);
  std::string user_recipe = record.user_recipe;
  std::string recipe_name = "the recipe that the checkpoint carries";
  if (!options.recipe.empty()) {
    const Location file = locate(options.recipe);
    user_recipe = read_argument([&] { return file.read(kMaxRecipeBytes); });
    recipe_name = file.shown();
  }
  std::shared_ptr<const Recipe> recipe;
  if (!user_recipe.empty() || !options.recipe.empty())
    recipe = std::make_shared<const Recipe>(parse_recipe(user_recipe, recipe_name));

  ModelFiles files = checkpoint.files;
  if (!options.config.empty()) {
    files = overlaid(checkpoint.files, read_argument([&] { return named_files(locate(options.config)); }));
    if (record.has_trained_tokenizer) files = overlaid(std::move(files), tokenizer_files(checkpoint.files));
  } else if (prefer == Prefer::kNamed && !options.model.empty()) {
    files.erase(kConfigFile);
  }

  files = with_named_tokenizer(std::move(files), options.tokenizer);
  Value config;
  std::string text;
  const auto file = files.find(kConfigFile);
  if (file != files.end()) {
    const auto read = [&] { return parse_config(text = read_config(file->second), file->second.shown()); };
    config = options.config.empty() ? read() : read_argument(read);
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

  const bool defers_to_run = !options.config.empty() && prefer == Prefer::kCarried && !options.allow.mismatch;
  if (defers_to_run) require_config_of_run(checkpoint, recipe, config);
  const bool is_overruled = defers_to_run && keeps_run_config(checkpoint, recipe, config);
  if (is_overruled) {
    file->second = checkpoint.files.at(kConfigFile);
    config = parse_config(text = read_config(file->second), file->second.shown());
    recipe = user_recipe.empty() ? builtin_recipe(config, file->second, options.model) : recipe;
  }
  if (edited) config = parse_config(text = *edited, kConfigFile);

  using enum ResolvedModel::Origin;
  const auto origin = !options.config.empty() && !is_overruled ? kNamed
                      : file == files.end()                    ? kPreset
                      : edited                                 ? kEdited
                                                               : kCarried;
  ResolvedModel resolved{BoundRecipe(recipe, config, options.model),
                         std::move(text),
                         origin,
                         files,
                         std::move(user_recipe),
                         edited ? quantization_of(config) : own_quantization(checkpoint, config),
                         options.allow,
                         options.config};
  if (is_overruled) {
    resolved.notes.push_back(
        fmt::format("the run computed another model than {} describes, so its own config is used",
                    printable(options.config)));
  }
  if (!resolved.user_recipe.empty() && options.recipe.empty())
    resolved.notes.push_back(fmt::format("used the recipe {}, which the checkpoint carries", recipe->name));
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
  const auto resolve = [&] {
    return std::optional(require_model(checkpoint, options, Prefer::kCarried, edited));
  };
  const bool is_named = !options.config.empty() || !options.model.empty() || !options.recipe.empty();
  return is_named ? resolve() : probe(resolve);
}

std::optional<LayerPlan> plan_of(const std::optional<ResolvedModel>& resolved) {
  return resolved ? std::optional(resolved->model.plan()) : std::nullopt;
}

}  // namespace tensorferry
