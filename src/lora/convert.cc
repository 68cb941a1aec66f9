#include "lora/convert.h"

#include "core/text.h"
#include "format/any/open.h"
#include "format/peft/writer.h"
#include "lora/library_factors.h"
#include "lora/maxtext_factors.h"
#include "lora/merge.h"
#include "store/remote/url.h"
#include "view/views.h"
#include "weights/layout.h"
#include "weights/tokenizer_files.h"

namespace tensorferry::lora {
namespace {

// This provenance key says that each float32 `kernel_lora_b` has that dtype only because of a folded
// constant, and came in the dtype of its `kernel_lora_a`.
constexpr const char* kOnlyFolded = "lora.only_folded";

// This provenance key says that the recorded prefix comes from the adapter's names, not from a base's files.
constexpr const char* kImported = "lora.imported";

Error cannot_hold(std::string_view holder, const std::string& name, std::string_view what) {
  return advise(invalid("it {} {}, and {}'s LoRA adapts only the kernels of dense layers", what,
                        printable(name), holder),
                "", "merge it into the model: tensorferry convert BASE DST --adapter ADAPTER");
}

double commonest_scale(const FactorMap& factors) {
  std::map<double, int> counts;
  for (const auto& [name, pair] : factors) counts[pair.scale] += pair.scale > 0 ? 1 : 0;
  const auto most = std::ranges::max_element(counts, {}, [](const auto& count) { return count.second; });
  return most->second > 0 ? most->first : 1;
}

// A stack needs factors of one dtype for each of its layers.
void fill_stacks(FactorMap& factors, std::span<const Mapping> mappings, Provenance& provenance) {
  std::map<std::string, Factors> samples;
  for (const auto& [name, pair] : factors) {
    Factors& sample = samples.try_emplace(kind_of(parse_path(name)), pair).first->second;
    if (sample.rows.dtype() != pair.rows.dtype()) sample.rows = cast(sample.rows, DType::kFloat32);
    if (sample.columns.dtype() != pair.columns.dtype())
      sample.columns = cast(sample.columns, DType::kFloat32);
  }
  for (const Mapping& mapping : mappings) {
    for (std::size_t part = 0; part < mapping.maxtext.size(); ++part) {
      const std::string& name = mapping.maxtext[part];
      const auto sample = samples.find(kind_of(parse_path(name)));
      if (sample == samples.end()) continue;
      const auto& [rows, columns, scale] = sample->second;
      Factors& pair = factors[name];
      if (!pair.rows) {
        const std::int64_t inputs = kernel_form(mapping).inputs;
        pair = {zeros(rows.dtype(), {inputs, sample->second.rank()}),
                zeros(columns.dtype(), {volume(mapping.maxtext_shape(part)) / inputs, sample->second.rank()}),
                scale};
        provenance[rank_key(name)] = "0";
      }
      pair = {cast(pair.rows, rows.dtype()), cast(pair.columns, columns.dtype()), scale};
    }
  }
}

// Only the base's config is carried along, so that converting back needs no flags.
Converted output_with_model(const Adapter& adapter, const ResolvedModel& resolved) {
  const BoundRecipe& model = resolved.model;
  Converted out = output_for(resolved);
  out.files = adapter.checkpoint.files;
  out.config = resolved.config_text;
  out.provenance = ConversionRecord{.family = out.family,
                                    .user_recipe = resolved.user_recipe,
                                    .choices = model.choices(),
                                    .has_trained_tokenizer = has_tokenizer(out.files)}
                       .write();
  const std::optional<DType> dtype = adapter.kernel_dtype();
  out.provenance[kKernelDType] = dtype ? name_of(*dtype) : "base";
  return out;
}

void cast_all(Tree& tree, const ConvertOptions& options) {
  if (const std::optional<DType> dtype = requested_dtype(options.dtype)) {
    for (Leaf& leaf : tree) leaf.tensor = cast(leaf.tensor, *dtype);
  }
}

// Detects the adapter's prefixes, so that converting back restores its names.
void detect_prefixes(const Tree& tensors, BoundRecipe& model) {
  Tree weights = tensors;
  for (Leaf& leaf : weights)
    leaf.path[0].text = leaf.path[0].text.substr(0, leaf.path[0].text.rfind(".lora_")) + ".weight";
  model.bind_tensors(weights);
  model.detect_choices();
}

// Returns the path or the URL of the adapter's base in Hugging Face's format, or an empty string. A run may
// record a MaxText checkpoint, which transformers cannot load.
std::string place_of_base(const Adapter& adapter, const ResolvedModel& resolved,
                          const ConvertOptions& options) {
  const bool has_sums = adapter.settings["base"]["sums"].is_true();
  std::string path = adapter.settings.base();
  if (!path.empty() && (!has_sums || path.starts_with("hf://"))) return path;
  const auto place_of = [&](const Checkpoint& model) {
    const bool is_original = model.format == Checkpoint::Format::kHuggingFace;
    return is_original ? model.location.resolved().path : ConversionRecord::read(model.provenance).origin;
  };
  // --config is often the model that a chain of runs began with, and only the sums tell if it is this one's
  // base.
  const Checkpoint named = named_checkpoint(resolved.config_path).value_or(Checkpoint());
  const auto is_base = [&](Checkpoint model) {
    Adapter plain = adapter;
    plain.settings.complete({.quantize = "none"});
    const ConvertOptions check{.dry_run = model.location.store->traits().is_remote,
                               .model = {.model = options.model.model},
                               .resources = options.resources};
    return !refusal_of([&] { merge_adapter(model, std::move(plain), check); });
  };
  if (!place_of(named).empty() && (!has_sums || is_base(named))) return place_of(named);
  const Checkpoint recorded = open_recorded_base(adapter.checkpoint, adapter.settings).value_or(Checkpoint());
  for (const Checkpoint* each : {&recorded, &adapter.checkpoint}) {
    if (!place_of(*each).empty()) return place_of(*each);
  }
  if (has_sums) return "";
  const Value stated = resolved.model.config()["_name_or_path"];
  return stated.text() != nullptr ? *stated.text() : "";
}

PeftBase for_peft(const std::string& place, std::string owner) {
  const auto url = probe([&] { return remote::parse_store_url(place); });
  if (!url || url->scheme != "hf") return {place, "", std::move(owner)};
  const bool has_revision = url->root.find('@') != std::string::npos;
  return {url->name + url->path.substr(url->root.size()), has_revision ? url->revision : "",
          std::move(owner)};
}

// The sums of a base hold only under the names that the run had.
void forget_sums(Settings& settings) {
  if (!settings.base().empty()) settings.set("base", Value::Map{{"path", settings.base()}});
}

Error changed_config(std::string_view holder, const std::string& how) {
  return advise(
      invalid(
          "its run changed the model's config, and {} would put the adapter on a base that has the old one",
          holder),
      how,
      "merge it, which keeps the run's config: tensorferry convert BASE DST --to hf --adapter "
      "ADAPTER; or add --allow inexact");
}

// Returns MaxText's factors or a library's, by the Hugging Face names of `resolved`. A tower's are left out.
FactorMap own_factors(Adapter& adapter, const ResolvedModel& resolved, const ConvertOptions& options) {
  const BoundRecipe& model = resolved.model;
  adapter.require_only_factors();
  if (adapter.library == nullptr) {
    const std::vector<Mapping> mappings = model.mappings();
    FactorMap flat = adapter.flat_factors(model.plan(), adapter.settings.required_alpha());
    require_kernels(flat, mappings);
    require_settled(flat, model);
    return map_all(mappings, Naming::kMaxText, flat);
  }
  const std::vector<LeftOut> tower = leave_out_tower(adapter.factors, *adapter.library);
  if (options.multimodal && !tower.empty()) {
    throw advise(invalid("it has {}, and an adapter is converted only for the text model",
                         printable(tower.front().name)),
                 "", "merge it into the model: tensorferry convert BASE DST --adapter ADAPTER --multimodal");
  }
  if (adapter.factors.empty()) throw invalid("it has no LoRA factors for the text model");
  append(adapter.left_out, tower);
  return adapter.library_factors(model.mappings(*adapter.library));
}

// Returns the text model's factors by plain name, for a `holder` that adapts only dense layers.
FactorMap text_factors(Adapter& adapter, ResolvedModel& resolved, const ConvertOptions& options,
                       std::string_view holder, std::vector<LeftOut>& left_out) {
  BoundRecipe& model = resolved.model;
  if (!adapter.peft) {
    FactorMap plain;
    for (const auto& [name, pair] : own_factors(adapter, resolved, options)) plain[plain_name(name)] = pair;
    left_out = adapter.left_out;
    return plain;
  }
  Peft& peft = *adapter.peft;
  left_out = model.leave_out(peft.tensors(), Naming::kHuggingFace);
  if (options.multimodal && !left_out.empty()) throw cannot_hold(holder, left_out.front().name, "has");
  for (LeftOut& leaf : left_out) leaf.reason = "it adapts no part of the text model";
  detect_prefixes(peft.tensors(), model);
  Shapes shapes = shapes_of(plain_mappings(model, true));
  const bool is_tied = !shapes.contains(kHead) && shapes.contains(kEmbedding);
  if (is_tied) shapes[kHead] = shapes.at(kEmbedding);

  Changes changes =
      peft.changes({shapes, true, model.config()["model_type"].plain()}, adapter.settings.required_alpha());
  if (is_tied && changes.factors.contains(kHead)) throw cannot_hold(holder, kHead, "adapts the tied head");
  if (!changes.embeddings.empty())
    throw cannot_hold(holder, *changes.embeddings.begin(), "adapts the embedding");
  for (const Tensors* whole : {&changes.trained, &changes.saved}) {
    if (!whole->empty())
      throw cannot_hold(holder, whole->begin()->first,
                        "holds (by modules_to_save, bias or save_embedding_layers) all of");
  }
  if (changes.factors.empty()) throw invalid("it has no LoRA factors for the text model");
  for (const auto& [name, pair] : changes.factors) {
    if (name.find(".experts.") != std::string::npos)
      throw cannot_hold(holder, name, "adapts the routed experts");
  }
  return std::move(changes.factors);
}

// Throws Error if the adapter's library computed another model than the config describes, since `holder`
// would follow the config. If that is allowed, it returns the differences.
std::vector<std::string> require_config_followed(const Adapter& adapter, ResolvedModel resolved,
                                                 std::string_view holder) {
  if (adapter.library == nullptr) return {};
  const bool is_allowed = std::exchange(resolved.allow.inexact, true);
  std::vector<std::string> differences =
      follow_library(*adapter.library, ConversionRecord::read(adapter.checkpoint.provenance), resolved);
  if (!differences.empty() && !is_allowed) throw changed_config(holder, differences.front() + ".");
  return differences;
}

void record(Settings& settings, std::int64_t rank, std::int64_t layers, Converted& out) {
  settings.set("enable_lora", true);
  settings.set("lora_rank", rank);
  settings.set("lora_module_path", module_path(out.tree, layers));
  out.provenance[kRecord] = settings.json();
}

}  // namespace

void keep_adapter(const Adapter& adapter, bool is_alone, std::int64_t layers, Converted& out) {
  for (const auto& [key, value] : adapter.checkpoint.provenance) {
    if (key.starts_with(kRecord)) out.provenance[key] = value;
  }
  // This is recorded because --dtype changes the factors' dtype, which otherwise implies it.
  if (const std::optional<DType> dtype = adapter.kernel_dtype())
    out.provenance[kKernelDType] = name_of(*dtype);
  Settings settings = adapter.settings;
  record(settings, adapter.rank(), layers, out);
  if (!is_alone || out.to != Target::kMaxText) return;
  out.is_adapter = true;
  out.maxtext_args = settings.arguments();
  if (!settings.alpha())
    out.warnings.emplace_back(
        "nothing records the adapter's alpha: give MaxText the lora.lora_alpha of its run, or record it with "
        "--lora-alpha");
}

Converted import_adapter(Adapter adapter, const ConvertOptions& options) {
  if (adapter.is_maxtexts()) throw invalid("it is no PEFT adapter");
  ResolvedModel resolved = model_of(adapter, options.model);
  BoundRecipe& model = resolved.model;
  std::vector<LeftOut> left_out;
  FactorMap plain = text_factors(adapter, resolved, options, "MaxText", left_out);
  const std::vector<Mapping> mappings = plain_mappings(model, true);
  const double scale = commonest_scale(plain);
  const auto rescaled =
      std::ranges::count_if(plain, [&](const auto& pair) { return pair.second.scale != scale; });
  const bool is_uniform = rescaled == 0 && std::ranges::all_of(plain, [](const auto& pair) {
                            return pair.second.rows.dtype() == pair.second.columns.dtype();
                          });

  FactorMap factors = map_all(mappings, Naming::kHuggingFace, plain);
  Converted out = output_with_model(adapter, resolved);
  out.left_out = std::move(left_out);
  append(out.warnings, require_config_followed(adapter, resolved, "MaxText"));
  if (adapter.peft) out.provenance[kImported] = "true";
  if (is_uniform && options.dtype.empty()) out.provenance[kOnlyFolded] = "true";
  std::int64_t rank = 0;
  for (const auto& [name, pair] : factors) rank = std::max(rank, pair.rank());
  for (auto& [name, pair] : factors) {
    if (!name.ends_with("/kernel") || pair.rows.rank() != 2) throw cannot_hold("MaxText", name, "adapts");
    if (pair.rank() < rank) out.provenance[rank_key(name)] = std::to_string(pair.rank());
    const Factors scaled = with_scale(pair, scale);
    pair = {with_rank(scaled.rows, rank), with_rank(scaled.columns, rank), scale};
  }
  out.layout = layout_for(model, options.layout);
  if (out.layout == Layout::kScanned) fill_stacks(factors, mappings, out.provenance);
  Tree flat = factor_leaves(factors);
  cast_all(flat, options);
  out.tree = wrap_factors(place_layers(std::move(flat), model.plan(), *out.layout));

  const double alpha = tidy(scale * static_cast<double>(rank));
  const auto padded = std::ranges::count_if(
      out.provenance, [](const auto& entry) { return entry.first.starts_with(rank_key("")); });
  if (rescaled > 0 || padded > 0 || alpha != adapter.settings.alpha()) {
    out.notes.push_back(
        fmt::format("MaxText has one rank and one alpha, here {} and {}: the scale of {} is folded into "
                    "its factors, and those of {} are padded with zeros",
                    rank, alpha, counted(rescaled, "module"), counted(padded, "kernel")));
  }
  if (adapter.peft && adapter.peft->config()["lora_dropout"].is_true())
    out.notes.emplace_back("MaxText has no lora_dropout, which matters only in training");
  append(out.notes, model.notes());
  adapter.settings.set("lora_alpha", alpha);
  if (adapter.library != nullptr) forget_sums(adapter.settings);
  record(adapter.settings, rank, model.plan().layers, out);
  out.is_adapter = true;
  out.maxtext_args = adapter.settings.arguments();
  return out;
}

Converted export_adapter(Adapter adapter, const ConvertOptions& options) {
  adapter.require_only_factors();
  const double alpha = adapter.settings.required_alpha();
  ResolvedModel resolved = model_of(adapter, options.model);
  BoundRecipe& model = resolved.model;
  model.set_exporting();
  if (!adapter.checkpoint.provenance.contains(kImported)) choose_loaded_prefix(model);
  const std::vector<Mapping> mappings = model.mappings();
  FactorMap factors = own_factors(adapter, resolved, options);
  const ConversionRecord run = ConversionRecord::read(adapter.checkpoint.provenance);
  require_expressed(run, resolved.allow);
  const bool is_overruled =
      !options.model.config.empty() && resolved.origin == ResolvedModel::Origin::kCarried;
  const std::vector<std::string> differences = require_config_followed(adapter, resolved, "PEFT");
  if ((run.run_changed || is_overruled) && !resolved.allow.inexact) throw changed_config("PEFT", "");

  const std::int64_t rank = adapter.rank();
  for (auto& [name, pair] : factors) {
    if (!name.ends_with(".weight"))
      throw invalid("it adapts {}, which is no module in PEFT's sense", printable(name));
    pair = with_scale(pair.transposed(), alpha / static_cast<double>(rank)).transposed();
    if (adapter.checkpoint.provenance.contains(kOnlyFolded))
      pair.rows = cast(pair.rows, pair.columns.dtype());
  }
  std::vector<std::string> others;
  for (const Mapping& mapping : mappings) {
    for (std::size_t part = 0; part < mapping.hf.size(); ++part) {
      std::string name = mapping.hf_name(part, 0);
      // PEFT takes the old names of separate experts for the fused ones too.
      if (name.ends_with("gate_up_proj"))
        append(others, {"gate_proj.weight", "up_proj.weight", "down_proj.weight"});
      if (!factors.contains(name)) others.push_back(std::move(name));
    }
  }
  const std::string base = place_of_base(adapter, resolved, options);
  const bool has_tower = text_model_alone(model.config()) != model.config();
  const Value classes = model.config()["architectures"];
  const bool is_wrapped = has_tower && model.respelled("model.") != "model." && !classes.list().empty();
  PeftFiles files = as_peft(factors, rank, alpha, others, has_tower,
                            for_peft(base, is_wrapped ? classes.list().front().plain() : ""));

  Converted out = output_with_model(adapter, resolved);
  out.tree = std::move(files.tree);
  cast_all(out.tree, options);
  out.adapter_config = std::move(files.config);
  if (base.empty()) {
    out.notes.push_back("no Hugging Face model is known to be its base" +
                        (adapter.settings.base().empty()
                             ? ""
                             : ": export " + printable(adapter.settings.base()) + " to have one"));
  }
  adapter.settings.set("lora_rank", rank);
  if (adapter.library != nullptr) forget_sums(adapter.settings);
  append(out.warnings, differences);
  out.provenance[kRecord] = adapter.settings.json();
  append(out.left_out, std::move(adapter.left_out));
  append(out.notes, model.notes());
  if (adapter.settings.is_quantized()) {
    out.warnings.push_back(
        fmt::format("it was trained on a base quantized as {}, which PEFT does not do in the same way: "
                    "`convert BASE DST --adapter` gives the model that was trained",
                    printable(adapter.settings.quantize())));
  }
  return out;
}

Converted adapter_for_library(Adapter adapter, const Library& library, bool has_unit_scale,
                              const ConvertOptions& options) {
  ResolvedModel resolved = model_of(adapter, options.model);
  std::vector<LeftOut> left_out;
  const FactorMap plain = text_factors(adapter, resolved, options, library.title, left_out);
  const double scale = has_unit_scale ? 1 : commonest_scale(plain);
  LibraryAdapter made =
      factors_for_library(plain, plain_mappings(resolved.model, library), scale, options.resources);
  const double alpha = tidy(scale * static_cast<double>(made.rank));

  Converted out = output_with_model(adapter, resolved);
  out.library = &library;
  out.left_out = std::move(left_out);
  out.tree = std::move(made.factors);
  cast_all(out.tree, options);
  if (adapter.library != &library)
    append(out.warnings, require_config_followed(adapter, resolved, library.title));
  if (adapter.library != &library) append(out.warnings, resolved.model.edit_config_for(library));
  out.notes.push_back(
      has_unit_scale
          ? fmt::format("the adapter has the rank {}, and its scale is folded into its factors", made.rank)
          : fmt::format("qwix applies the adapter with rank={}, alpha={} and module_path='{}'", made.rank,
                        alpha, printable(made.module_path)));
  Settings& settings = adapter.settings;
  if (adapter.library != &library) forget_sums(settings);
  settings.set("enable_lora", true);
  settings.set("lora_rank", made.rank);
  settings.set("lora_alpha", alpha);
  settings.set("lora_module_path", made.module_path);
  out.provenance[kRecord] = settings.json();
  // An adapter that stays in the library which trained it must not pass for a conversion's.
  if (adapter.library == &library && ConversionRecord::read(adapter.checkpoint.provenance).family.empty())
    out.provenance.erase("family");
  return out;
}

}  // namespace tensorferry::lora
