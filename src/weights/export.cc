#include "weights/export.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <set>

#include "core/text.h"
#include "maxtext/wrapping.h"
#include "view/views.h"
#include "weights/constants.h"
#include "weights/copies.h"
#include "weights/fp8_kernels.h"
#include "weights/model_class.h"

namespace tensorferry {
namespace {

// Returns the key=value of each flag of a run that its config does not express.
std::vector<std::string> unexpressed_flags(const ConversionRecord& record) {
  if (record.run_inexact.empty()) return {};
  const Value flags = parse_json(record.run_inexact);
  return mapped(flags.list(), [](const Value& flag) { return printable(flag.plain()); });
}

std::string folding_note(std::span<const Mapping> mappings, const Tree& flat, bool exporting) {
  std::int64_t exact = 0;
  std::int64_t rounded = 0;
  std::set<Path> folded;
  for (const Mapping& mapping : mappings) {
    if (mapping.folds()) folded.insert(parse_path(mapping.maxtext[0]));
  }
  for (const Leaf& leaf : flat) {
    if (folded.contains(leaf.path)) ++(size_of(leaf.tensor.dtype()) < 4 ? rounded : exact);
  }
  if (exporting && rounded > 0) {
    return fmt::format(
        "MaxText folds a scale or an offset into {}, and this checkpoint holds them rounded to 16 bits: they "
        "come back as closely as that rounding allows, which may not be bit for bit",
        counted(rounded, "weight"));
  }
  if (exporting || exact == 0) return "";
  return fmt::format(
      "MaxText folds a scale or an offset into {}, which are stored as float32 to keep them from being "
      "rounded",
      counted(exact, "weight"));
}

void add_notes(const BoundRecipe& model, std::string folding, Converted& out) {
  if (!folding.empty()) out.notes.push_back(std::move(folding));
  append(out.notes, model.notes());
}

Tensors tensors_by_name(const Tree& tree) {
  Tensors tensors;
  for (const Leaf& leaf : tree) tensors.emplace(join(leaf.path), leaf.tensor);
  return tensors;
}

// Returns what the way back to Hugging Face's names needs to know. `mapped` are the weights of `out`.
ConversionRecord record_of_import(const ModelWeights& weights, const Mapped& mapped,
                                  std::optional<DType> dtype, const Converted& out) {
  // The dtype that a quantized model's config states is not that of the weights as they were dequantized.
  const bool is_upcast = dtype && mapped.source_dtype == DType::kFloat32 && !weights.quantization.is_null();
  ConversionRecord record{.family = out.family,
                          .user_recipe = weights.user_recipe,
                          .choices = weights.model.choices(),
                          .multimodal = weights.model.is_multimodal(),
                          .complete = out.left_out.size() == weights.duplicates.size(),
                          .had_copies = !weights.duplicates.empty(),
                          .dtype = is_upcast ? DType::kBfloat16 : mapped.source_dtype,
                          .odd_dtypes = mapped.odd_dtypes,
                          .has_trained_tokenizer = weights.record.has_trained_tokenizer,
                          .run_flags = weights.record.run_flags,
                          .run_inexact = weights.record.run_inexact};
  // The config that came with a library's weights may state any dtype.
  if (weights.library != nullptr) record.dtype = weights.record.dtype;
  return record;
}

}  // namespace

void require_fit(const ModelWeights& weights, const Resources& resources) {
  if (weights.fit.ok()) {
    require_true_constants(weights, resources);
    return require_true_duplicates(weights, resources);
  }
  const bool is_preset = weights.origin == ResolvedModel::Origin::kPreset;
  throw advise(
      about("its tensors are not those of its config", weights.misfit()), {},
      is_preset ? "if it is not of the size that --model names, add --config with its config.json" : "");
}

void require_expressed(const ConversionRecord& record, const Allowances& allow) {
  if (record.run_inexact.empty() || allow.inexact) return;
  throw advise(invalid("the run that trained it had {}, which its config.json cannot express, so this would "
                       "be another model",
                       fmt::join(unexpressed_flags(record), " ")),
               {}, "to go on all the same, add --allow inexact");
}

Converted output_for(const ResolvedModel& resolved) {
  Converted out;
  out.family = resolved.model.recipe().name;
  out.files = resolved.files;
  if (resolved.origin != ResolvedModel::Origin::kCarried) out.config = resolved.config_text;
  out.notes = resolved.notes;
  return out;
}

Mapped flat_weights(const ModelWeights& weights, std::optional<DType> dtype, const Resources& resources) {
  require_fit(weights, resources);
  if (!weights.model.open_choices().empty()) throw weights.model.unsettled();
  return in_flat_form(weights, dtype);
}

Mapped in_flat_form(const ModelWeights& weights, std::optional<DType> dtype) {
  const BoundRecipe& model = weights.model;
  if (weights.naming == Naming::kMaxText) return {weights.found.tree};
  if (weights.naming == Naming::kHuggingFace) return to_maxtext(weights.mappings, model.tensors(), dtype);
  const Tensors hf =
      tensors_by_name(to_hf(weights.mappings, model.tensors(), std::nullopt, weights.record.odd_dtypes).tree);
  return to_maxtext(mappings_within(model.mappings(), hf), hf, dtype);
}

Converted export_maxtext(const ModelWeights& weights, Layout layout, std::optional<DType> dtype,
                         const Resources& resources) {
  const BoundRecipe& model = weights.model;
  Mapped flat = flat_weights(weights, dtype, resources);
  Converted out = output_for(weights);
  out.add(weights.findings);
  const bool is_librarys = weights.library != nullptr;
  add_notes(model,
            dtype ? "" : folding_note(is_librarys ? model.mappings() : weights.mappings, flat.tree, false),
            out);
  if (is_librarys) {
    append(out.notes, weights.config_edits);
    restate_config(weights.config_text, model.config(), std::nullopt, std::nullopt, out);
  }
  out.provenance = record_of_import(weights, flat, dtype, out).write();
  import_fp8_kernels(weights, flat.tree, out);
  out.layout = layout;
  out.tree = wrap_weights(place_layers(std::move(flat.tree), model.plan(), layout));
  return out;
}

Converted export_hf(const ModelWeights& weights, std::optional<DType> dtype) {
  const BoundRecipe& model = weights.model;
  require_fit(weights, {});
  Tree flat = weights.library != nullptr ? weights.found.tree : flat_weights(weights, dtype, {}).tree;
  require_expressed(weights.record, weights.allow);

  Converted out = output_for(weights);
  if (weights.origin == ResolvedModel::Origin::kPreset)
    out.notes.emplace_back("config.json is that of MaxText's preset");
  out.add(weights.findings);
  append(out.notes, weights.found.notes);
  append(out.notes, weights.config_edits);
  for (const Mapping& mapping : weights.mappings)
    std::ignore = mapping.hf_shape(0);  // This checks a stack's axis.
  Mapped mapped = to_hf(weights.mappings, model.tensors(), dtype, weights.record.odd_dtypes);
  out.tree = std::move(mapped.tree);
  add_copies(weights, out.tree);
  append(out.tree, constants_of(model));
  append(out.left_out, cut_padding(weights.mappings, flat));
  if (weights.library == nullptr) add_notes(model, folding_note(weights.mappings, flat, true), out);
  // MaxText has no head for another task, so the export is a language model.
  Value config = model.config();
  if (const std::string name = class_of(config); is_known("task_classes", name)) {
    config = config.merged(
        Value::Map{{"architectures", Value::List{name.substr(0, name.rfind("For")) + "ForCausalLM"}}});
    out.notes.push_back(
        fmt::format("config.json no longer names {}, whose head the model lacks", printable(name)));
  }
  const bool is_own_config = weights.origin <= ResolvedModel::Origin::kEdited;
  restate_config(weights.config_text, config, dtype.value_or(mapped.source_dtype),
                 is_own_config ? weights.record.dtype : std::nullopt, out);
  out.provenance = ConversionRecord{.user_recipe = weights.user_recipe}.write();
  return out;
}

Converted export_library(const ModelWeights& weights, const Library& library, std::optional<DType> dtype,
                         const Resources& resources, const Tree& like) {
  BoundRecipe model = weights.model;
  model.bind_tensors(like);
  const std::vector<Mapping> all = model.mappings(library);
  const bool is_hugging_face = weights.naming == Naming::kHuggingFace;
  require_fit(weights, resources);
  Converted out = is_hugging_face ? output_for(weights) : export_hf(weights, dtype);
  if (is_hugging_face) out.add(weights.findings);
  const Tensors hf = is_hugging_face ? weights.model.tensors() : tensors_by_name(out.tree);
  // Under --allow mismatch some weights may be absent.
  const std::vector<Mapping> mappings = weights.allow.mismatch ? mappings_within(all, hf) : all;
  for (const Mapping& mapping : mappings) {
    const std::int64_t rows = mapping.hf_shape(0)[0];
    if (mapping.padded == 0 || mapping.padded >= rows) continue;
    out.left_out.push_back(
        {fmt::format("{}[{}:{}]", mapping.hf_name(0, 0), mapping.padded, rows),
         fmt::format("past the {} that {} has", counted(mapping.padded, "row"), library.title)});
  }
  Mapped mapped = to_maxtext(mappings, hf, dtype);
  // Loading has reported what the weights' own library computes, unless a conversion wrote them.
  if (weights.library != &library) append(out.warnings, model.edit_config_for(library));
  ConversionRecord record = record_of_import(weights, mapped, dtype, out);
  // The choices that only MaxText's tensors have say nothing about these.
  for (const auto& [choice, form] : model.hidden_choices()) record.choices.erase(choice);
  out.provenance = record.write();
  out.library = &library;
  out.tree = std::move(mapped.tree);
  return out;
}

void add_arguments(const ModelWeights& weights, Converted& out) {
  const BoundRecipe& model = weights.model;
  const std::vector<std::string> inexact = model.inexact();
  if (!inexact.empty() && !weights.allow.inexact && weights.record.run_flags.empty()) {
    throw advise(invalid("MaxText would compute another model: {}", fmt::join(inexact, "; ")), {},
                 "to convert it all the same, add --allow inexact");
  }
  if (weights.record.run_flags.empty()) append(out.warnings, inexact);
  out.maxtext_args = model.arguments();
  for (const std::string& flag : unexpressed_flags(weights.record)) {
    if (flag.find('=') >= flag.find(' '))
      continue;  // This says in words what the launcher could not make exact.
    const std::string key = flag.substr(0, flag.find('=') + 1);
    std::erase_if(out.maxtext_args, [&](const std::string& other) { return other.starts_with(key); });
    out.maxtext_args.push_back(flag);
  }
  state_fp8_kernels(model, out);
  out.maxtext_args.emplace_back("override_model_config=true");
  append(out.warnings, model.warnings());
}

std::vector<LeftOut> cut_padding(std::span<const Mapping> mappings, Tree& flat) {
  std::vector<LeftOut> cut;
  for (const Mapping& mapping : mappings) {
    for (std::size_t part = 0; mapping.padded > 0 && part < mapping.maxtext.size(); ++part) {
      const std::int64_t rows = shape_of(mapping.rule->axes.maxtext[part], mapping.sizes)[0];
      const auto leaf = std::ranges::find(flat, parse_path(mapping.maxtext[part]), &Leaf::path);
      if (mapping.padded <= rows || leaf == flat.end()) continue;
      leaf->tensor = slice(leaf->tensor, 0, 0, rows);
      cut.push_back({fmt::format("{}[{}:{}]", mapping.maxtext[part], rows, mapping.padded),
                     fmt::format("padding past the {} of the config", counted(rows, "row"))});
    }
  }
  return cut;
}

void restate_config(const std::string& text, Value config, std::optional<DType> dtype,
                    std::optional<DType> came_with, Converted& out) {
  std::erase_if(out.files, [](const auto& file) { return is_known("quantization_files", file.first); });
  if (!quantization_of(config).is_null()) {
    config = without_quantization(config);
    out.notes.emplace_back("config.json has no quantization_config now");
  }
  const std::optional<DType> stated = stated_dtype(config);
  if (dtype && stated && stated != dtype && came_with != dtype) {
    config = with_dtype(config, *dtype);
    out.notes.push_back(fmt::format("config.json now states the dtype {}", name_of(*dtype)));
  }
  out.config = config == parse_config(text, "the config") ? text : config_text(config);
}

}  // namespace tensorferry
