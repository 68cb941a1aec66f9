// Exports a tree that has Hugging Face's names already. It keeps every tensor, towers too, and goes through
// the check of export_hf() wherever a recipe knows the model.
#include <algorithm>

#include "core/text.h"
#include "format/hf/quantized.h"
#include "format/hf/wrappers.h"
#include "weights/export.h"
#include "weights/model_class.h"
#include "weights/prediction_count.h"
#include "weights/respell.h"

namespace tensorferry {
namespace {

// Hugging Face's names are one key each, with dots in it.
void require_flat_names(const Checkpoint& source) {
  const auto is_foreign = [](const Leaf& leaf) { return leaf.tensor && leaf.path.size() != 1; };
  const auto is_dotted = [](const Leaf& leaf) {
    return leaf.tensor && join(leaf.path).find('.') != std::string::npos;
  };
  const auto foreign = std::ranges::find_if(source.tree, is_foreign);
  if (foreign == source.tree.end() &&
      (source.format == Checkpoint::Format::kHuggingFace || std::ranges::any_of(source.tree, is_dotted)))
    return;
  throw advise(mismatch("its tensors have neither MaxText's names nor Hugging Face's{}",
                        foreign == source.tree.end() ? "" : ": one is " + printable(foreign->path)),
               {}, "keep the tree as it is with --to orbax or --to safetensors");
}

// No quantization packs its codes into int64, which is the dtype of tables.
bool has_codes(const Tree& tree) {
  return std::ranges::any_of(tree, [](const Leaf& leaf) {
    return leaf.tensor && leaf.tensor.rank() > 1 && !is_wide_float(leaf.tensor.dtype()) &&
           leaf.tensor.dtype() != DType::kInt64;
  });
}

// A classifier or an embedding model has its own head, or none, in the place of the recipe's.
bool differs_only_by_task(const ModelWeights& weights) {
  const std::string name = class_of(weights.model.config());
  const bool is_headless = is_known("headless_classes", name) && !is_known("generating_classes", name);
  if (!is_headless && !is_known("task_classes", name) && !weights.files.contains(kModulesFile)) return false;
  const Tree expected = weights.expected();
  return weights.fit.misshapen.empty() &&
         std::ranges::all_of(weights.fit.missing,
                             [&](std::size_t i) { return is_known("heads", join(expected[i].path)); }) &&
         std::ranges::all_of(weights.fit.surplus, [&](std::size_t i) {
           return is_known("task_heads", join(weights.found.tree[i].path));
         });
}

// Throws Error unless the tree has the task's head or the tower that the config's class needs.
void require_parts_of_class(const ModelWeights& weights) {
  const std::string name = class_of(weights.model.config());
  const Value width = weights.model.variable("embed");
  const Value& config = weights.model.config();
  const std::int64_t labels = config["id2label"].is_true() ? std::ssize(config["id2label"].map())
                                                           : config["num_labels"].integer().value_or(2);
  const auto is_head = [&](const Leaf& leaf) {
    return leaf.tensor && leaf.tensor.rank() == 2 && leaf.tensor.shape()[0] == labels &&
           Value(leaf.tensor.shape()[1]) == width && is_known("task_heads", join(leaf.path));
  };
  if (is_known("task_classes", name) && std::ranges::none_of(weights.found.tree, is_head))
    throw mismatch("its config names {}, and it has no head for that task of the shape [{}, {}]",
                   printable(name), labels, width.plain());
  const auto is_of_tower = [](const LeftOut& leaf) { return is_known("tower_tensors", leaf.name); };
  if (class_needs_tower(config) && !weights.model.is_multimodal() &&
      std::ranges::none_of(weights.findings.left_out, is_of_tower))
    throw mismatch("its config names {}, and it has no weights of the vision tower", printable(name));
}

// Checks what can be checked of a model that the recipe refuses, or whose quantization is not known. Tensors
// that the recipe does not know may stand in for those that it misses, but not for a whole layer.
void check_roughly(Checkpoint source, ResolvedModel resolved, const Resources& resources) {
  const Value fields = text_fields(resolved.model.config(), {});
  for (const Value& entry : known("tensors_of_fields")) {
    const auto is_its = [pattern = entry["tensor"].plain()](const Leaf& leaf) {
      return fits("." + join(leaf.path), pattern);
    };
    if (fields[entry["field"].plain()].is_true() && std::ranges::none_of(source.tree, is_its))
      throw mismatch("its config has {}, and it has no tensor such as {}", entry["field"].plain(),
                     entry["tensor"].plain());
  }
  const std::size_t unknown = std::erase_if(source.tree, [](const Leaf& leaf) {
    return !leaf.tensor || !is_wide_float(leaf.tensor.dtype()) || has_packed_weights({leaf});
  });
  resolved.quantization = {};
  const auto weights =
      probe([&] { return load_weights(std::move(source), std::move(resolved), {.keeps_all = true}); });
  if (!weights || weights->fit.ok() || differs_only_by_task(*weights)) return;
  std::map<std::string, bool> is_there;  // by the flat form's layer, or module outside the layers
  for (const Mapping& mapping : weights->mappings) {
    const Path path = parse_path(mapping.maxtext[0]);
    const std::string part =
        path.size() > 2 ? join({path.begin() + 1, path.begin() + 3}) : mapping.maxtext[0];
    is_there[part] |=
        weights->model.tensors().contains(mapping.hf_name(0, 0)) || (unknown > 0 && path.size() < 5);
  }
  const bool lacks_part = std::ranges::any_of(is_there, [](const auto& part) { return !part.second; });
  const bool has_misfits = !weights->fit.missing.empty() || !weights->fit.misshapen.empty();
  const bool has_strays = std::ranges::any_of(weights->fit.surplus, [&](std::size_t i) {
    const std::string name = join(weights->found.tree[i].path);
    Tree alone{weights->found.tree[i]};
    return is_known("value_heads", name) || (is_in_next_layer(name, weights->model) &&
                                             weights->model.leave_out(alone, Naming::kHuggingFace).empty());
  });
  if (lacks_part || has_strays || (has_misfits && unknown == 0 && weights->fit.surplus.empty()))
    require_fit(*weights, resources);
}

// Returns the weights if they fit their recipe, or null if the recipe does not describe them.
std::shared_ptr<const ModelWeights> checked_weights(const Checkpoint& source, ResolvedModel resolved,
                                                    const Resources& resources, Converted& out) {
  resolved.model.require_unambiguous();
  resolved.allow = {};
  if (!has_codes(source.tree) && !has_packed_weights(source.tree)) resolved.quantization = {};
  const bool needs_tower =
      resolved.model.has_tower() && is_known("multimodal_classes", class_of(resolved.model.config()));
  std::shared_ptr<const ModelWeights> weights;
  const std::optional<Error> refusal =
      refusal_of([&] { weights = load_weights(source, resolved, {.multimodal = needs_tower}); });
  if (refusal && refusal->kind() != Error::Kind::kInvalid) throw Error(*refusal);
  if (refusal) {
    // The recipe refuses what MaxText lacks, and transformers may well have it.
    check_roughly(source, resolved, resources);
    out.notes.push_back("its tensors are checked only roughly against its config, since " +
                        first_line(*refusal));
    return nullptr;
  }
  if (weights->fit.ok() || !differs_only_by_task(*weights)) require_fit(*weights, resources);
  require_parts_of_class(*weights);
  std::set<Path> tables;
  for (const Mapping& mapping : weights->mappings) {
    if (mapping.rule->integers) tables.insert({{mapping.hf_name(0, 0)}});
  }
  for (const Leaf& leaf : weights->found.tree) {
    if (leaf.tensor && !is_wide_float(leaf.tensor.dtype()) && !tables.contains(leaf.path) &&
        !quantization_of(weights->model.config())["quant_method"].is_true())
      throw mismatch("{} is {}, and nothing says how it is quantized", printable(leaf.path),
                     name_of(leaf.tensor.dtype()));
  }
  return weights;
}

// Gives the text model the prefix under which the config's class looks for it.
void rename_for_class(const ModelWeights& weights, Converted& out) {
  BoundRecipe before = weights.model;
  before.set_exporting();
  BoundRecipe after = before;
  if (!after.choose_export_prefix()) return;
  const Tree old = expected_hf(before.mappings(), DType::kFloat32);
  const Tree wanted = expected_hf(after.mappings(), DType::kFloat32);
  std::map<Path, Path> names;
  for (std::size_t i = 0; i < old.size(); ++i) names[old[i].path] = wanted[i].path;
  for (std::size_t i = 0; i < before.duplicates().size(); ++i)
    names[{{before.duplicates()[i].name}}] = {{after.duplicates()[i].name}};
  for (Leaf& leaf : out.tree) {
    if (const auto found = names.find(leaf.path); found != names.end()) leaf.path = found->second;
  }
  out.notes.push_back(fmt::format("names such as {} are spelled {}, as the config's class loads them",
                                  printable(old[0].path), printable(wanted[0].path)));
}

// Gives the tensors the only form that transformers loads, where the recipe reads several.
void respell_for_export(const ModelWeights& weights, Converted& out) {
  BoundRecipe exporting = weights.model;
  exporting.set_exporting();
  const auto [removed, added] = respell(out.tree, weights.mappings, exporting.mappings());
  if (added == 0) return;
  out.notes.push_back(fmt::format("{} are joined into {}, as transformers loads them",
                                  counted(static_cast<std::int64_t>(removed), "tensor"), added));
}

}  // namespace

void reexport_hf(Checkpoint source, const std::optional<ResolvedModel>& resolved,
                 const ConvertOptions& options, Converted& out) {
  const std::optional<DType> dtype = requested_dtype(options.dtype);
  const bool is_checked = !options.model.allow.mismatch;
  const std::string text = out.config ? *out.config : read_config(out.files.at(kConfigFile));
  Value config = parse_config(text, kConfigFile);
  if (is_checked) require_flat_names(source);
  out.add(remove_wrappers(source.tree, resolved.has_value()));

  std::shared_ptr<const ModelWeights> weights;
  try {
    if (resolved) weights = checked_weights(source, *resolved, options.resources, out);
    if (const auto cause = known_cause(evidence_of(source)); !weights && cause && cause->is_unusable)
      throw advise(mismatch("it holds no usable model"), cause->cause, cause->fix);
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::kMismatch) throw;
    if (is_checked) throw advise(error, {}, "to write it all the same, add --allow mismatch");
    out.warnings.push_back(first_line(error));
  }
  if (!resolved)
    out.notes.emplace_back("no recipe knows this model, so its tensors are not checked against its config");

  const auto is_prediction = [](const LeftOut& leaf) { return is_known("prediction_tensors", leaf.name); };
  if (weights && !options.drop.empty() && std::ranges::none_of(weights->findings.left_out, is_prediction))
    config = recount_predictions(config, weights->model.predictions(), std::greater<>(), out);

  const Value method = quantization_of(config)["quant_method"];
  const bool is_loadable = method.is_true() && method != "modelopt";
  const Value quantization = resolved ? resolved->quantization : own_quantization(source, config);
  out.tree = std::move(source.tree);
  const bool needs_renaming = weights && weights->model.variable("export_prefix").is_true();
  if (!dtype && options.scheme.empty() && is_loadable && has_codes(out.tree) && !needs_renaming) return;
  try {
    if (has_codes(out.tree) || has_packed_weights(out.tree))
      out.add(dequantize_tree(out.tree, quantization, dtype));
  } catch (const Error& error) {
    throw advise(with_known_cause(error, {.maker = source.maker}), {},
                 "or copy the tensors as they are with --to safetensors");
  }
  if (weights) {
    respell_for_export(*weights, out);
    rename_for_class(*weights, out);
  }
  restate_config(text, config, dtype, std::nullopt, out);
  if (dtype) cast_tree(out.tree, *dtype, resolved);
}

}  // namespace tensorferry
