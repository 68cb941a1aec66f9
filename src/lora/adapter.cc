#include "lora/adapter.h"

#include "core/text.h"
#include "format/any/open.h"
#include "format/safetensors/reader.h"
#include "lora/library_factors.h"
#include "lora/maxtext_factors.h"
#include "store/local_store.h"
#include "store/remote/url.h"
#include "weights/ordering.h"

namespace tensorferry::lora {
namespace {

std::vector<Location> places_of_base(const Location& adapter, const std::string& name) {
  if (name.empty() || adapter.store != local_store() || printable(name) != name) return {};
  if (name.starts_with('/')) return {{local_store(), name}};
  return {{local_store(), adapter.resolved().parent().path + "/" + name}, {local_store(), "./" + name}};
}

// Returns the base that an adapter_config.json names, as a URL if it is one revision of a model on the Hub.
Value base_of_peft(const Value& config, const Location& adapter) {
  Value name = config["base_model_name_or_path"];
  const Value revision = config["revision"];
  if (!revision.is_true() || std::ranges::any_of(places_of_base(adapter, name.plain()), &Location::is_folder))
    return name;
  const auto url = probe([&] {
    return remote::parse_store_url(fmt::format("hf://{}@{}", name.plain(), remote::escape(revision.plain())));
  });
  return url && url->name == name.plain() ? Value(url->path) : name;
}

std::string base_with_config(const Adapter& adapter) {
  for (const Location& folder : places_of_base(adapter.checkpoint.location, adapter.settings.base())) {
    if ((folder / kConfigFile).is_file() || (folder / kCarriedFolder / kConfigFile).is_file())
      return folder.path;
  }
  return "";
}

// Stock MaxText's pre-training makes no adapter, whatever its flags say.
bool is_step_alone(const Tree& tree) { return tree.size() == 1 && join(tree[0].path) == "step"; }

std::vector<Mapping> with_plain_names(std::vector<Mapping> mappings) {
  for (Mapping& mapping : mappings) {
    for (Mapping::Name& name : mapping.hf) name.head = plain_name(name.head);
  }
  return mappings;
}

}  // namespace

Content content_of(const Checkpoint& checkpoint) {
  if (is_peft(checkpoint)) return Content::kPeft;
  const Tree& tree = checkpoint.tree;
  // A library's own factors have other names than qwix's, and the last key but one says that they are such.
  const auto may_be_factor = [](const Leaf& leaf) {
    return is_factor(leaf) ||
           (leaf.tensor && leaf.path.size() > 1 && leaf.path.end()[-2].text.ends_with("lora"));
  };
  if (std::ranges::none_of(tree, may_be_factor)) return Content::kNoAdapter;
  if (const auto model =
          holds_maxtext_model(tree) ? std::nullopt : probe([&] { return unwrap_library(tree); })) {
    if (model->factors.empty()) return Content::kNoAdapter;
    return model->weights.empty() ? Content::kFactors : Content::kFactorsAndBase;
  }
  // Factors in a tree of several models do not count as an adapter.
  const Tree weights = probe([&] { return unwrap_weights(tree); }).value_or(Unwrapped{}).weights;
  if (std::ranges::none_of(weights, is_factor)) return Content::kNoAdapter;
  const auto is_base = [](const Leaf& leaf) { return leaf.path[0].text == "params" && !is_factor(leaf); };
  return std::ranges::any_of(weights, is_base) ? Content::kFactorsAndBase : Content::kFactors;
}

Checkpoint open_adapter(const std::string& url) {
  const Location where = locate(url);
  if (!where.is_folder() || !(where / safetensors::kAdapterFile).is_file() ||
      !(where / kConfigFile).is_file())
    return open_checkpoint(where);
  Checkpoint checkpoint = open_checkpoint(where / safetensors::kAdapterFile);
  checkpoint.files = find_model_files(where);
  checkpoint.location = where;
  return checkpoint;
}

Adapter::Adapter(Checkpoint source, const AdapterOptions& options)
    : checkpoint(std::move(source)), settings(checkpoint) {
  const Content content = content_of(checkpoint);
  if (content == Content::kNoAdapter) {
    const Error error = invalid("it holds no LoRA factors");
    if (!is_step_alone(checkpoint.tree)) throw with_known_cause(error, evidence_of(checkpoint));
    throw advise(error, "stock MaxText's pre-training makes no adapter, and saves only `step`.",
                 "train it through `python -m tensorferry.maxtext`");
  }
  if (!checkpoint.has_checksums) checkpoint.provenance.clear();
  if (content == Content::kPeft) {
    if (const auto refusal = refusal_of([&] { peft.emplace(checkpoint); }))
      throw with_known_cause(*refusal, evidence_of(checkpoint));
    const Value& config = peft.value().config();
    settings.set("lora_alpha", config["lora_alpha"]);
    if (settings.base().empty() && config["base_model_name_or_path"].is_true())
      settings.set("base", Value::Map{{"path", base_of_peft(config, checkpoint.location)}});
    checkpoint.files.erase(kAdapterConfigFile);
  } else if (auto model =
                 holds_maxtext_model(checkpoint.tree) ? std::nullopt : unwrap_library(checkpoint.tree)) {
    library = model->library;
    root = std::move(model->root);
    factors = std::move(model->factors);
    left_out = std::move(model->left_out);
    for (const Leaf& leaf : model->weights) {
      weights.push_back(join(leaf.path));
      left_out.push_back({weights.back(), "the base model's, and no part of the adapter"});
    }
    if (model->has_own_factors) settings.set("lora_alpha", static_cast<double>(rank()));
  } else {
    Unwrapped all = unwrap_weights(checkpoint.tree).value_or(Unwrapped{});
    left_out = std::move(all.left_out);
    for (Leaf& leaf : all.weights) {
      if (is_factor(leaf)) {
        factors.push_back(std::move(leaf));
      } else {
        if (leaf.path[0].text == "params") weights.push_back(join(leaf.path));
        left_out.push_back({join(leaf.path), "the base model's, and no part of the adapter"});
      }
    }
  }
  settings.complete(options);
}

FactorMap Adapter::flat_factors(const std::optional<LayerPlan>& plan, double alpha) const {
  FlatTree flat = flatten_layers(factors, plan);
  FactorMap pairs = pair_factors(flat.tree, alpha);
  if (plan && flat.layout == Layout::kScanned && flat.old_naming.empty()) {
    if (const auto refusal =
            refusal_of([&] { std::ignore = place_layers(flat.tree, *plan, Layout::kScanned); }))
      throw of_another_model("its LoRA factors are not stacked as the model's layers are: {}",
                             first_line(*refusal));
  }
  if (const std::int64_t stated = settings["lora_rank"].integer().value_or(0);
      stated != 0 && stated != rank())
    throw mismatch("its LoRA factors have the rank {}, but it records {}", rank(), stated);
  std::erase_if(pairs, [&](const auto& pair) {
    const auto padded = checkpoint.provenance.find(rank_key(pair.first));
    return padded != checkpoint.provenance.end() && padded->second == "0";
  });
  for (auto& [name, pair] : pairs) {
    const auto padded = checkpoint.provenance.find(rank_key(name));
    if (padded == checkpoint.provenance.end()) continue;
    const std::int64_t own =
        std::clamp<std::int64_t>(parse_index(padded->second).value_or(pair.rank()), 1, pair.rank());
    pair = {with_rank(pair.rows, own), with_rank(pair.columns, own), pair.scale};
  }
  return pairs;
}

FactorMap Adapter::library_factors(std::span<const Mapping> mappings) const {
  if (const std::int64_t stated = settings["lora_rank"].integer().value_or(0);
      stated != 0 && !factors.empty() && stated != rank())
    throw mismatch("its LoRA factors have the rank {}, but it records {}", rank(), stated);
  return factors_from_library(factors, mappings, settings.required_alpha());
}

void Adapter::require_only_factors() const {
  if (weights.empty()) return;
  // A base has the kernel that a factor adapts, whether quantized or not.
  const std::string factor = join(factors.front().path);
  const std::string kernel = factor.substr(0, factor.rfind("_lora_"));
  if (std::ranges::any_of(weights, [&](const std::string& name) { return name.starts_with(kernel); })) return;
  throw invalid("beside its LoRA factors it has {}, and without them it would not be what was trained",
                listed(weights, 3));
}

std::int64_t Adapter::rank() const {
  if (peft) return peft->rank();
  const auto first =
      std::ranges::find_if(factors, [](const Leaf& leaf) { return leaf.path.back().text.ends_with('a'); });
  return first == factors.end() || first->tensor.rank() == 0 ? 0 : first->tensor.shape().back();
}

// qwix makes the factors in the dtype of the kernel that it is handed.
std::optional<DType> Adapter::kernel_dtype() const {
  const auto recorded = checkpoint.provenance.find(kKernelDType);
  if (recorded == checkpoint.provenance.end())
    return factors.empty() ? std::nullopt : std::optional(factors.front().tensor.dtype());
  return find_dtype(recorded->second);
}

std::optional<AdapterInfo> info_of(const Checkpoint& checkpoint, std::vector<std::string>& notes) try {
  const Content content = content_of(checkpoint);
  if (content == Content::kNoAdapter) return std::nullopt;
  const Adapter adapter(checkpoint, {});
  std::set<std::string> targets = adapter.peft ? adapter.peft->targets() : std::set<std::string>();
  for (const Leaf& leaf : adapter.factors) targets.insert(leaf.path.end()[-2].text);
  const Value config = adapter.peft ? adapter.peft->config() : Value();
  if (config["use_rslora"].is_true()) notes.emplace_back("its scale is alpha / sqrt(rank) (use_rslora)");
  if (config["rank_pattern"].is_true() || config["alpha_pattern"].is_true())
    notes.emplace_back("some modules have a rank or an alpha of their own (rank_pattern, alpha_pattern)");
  return AdapterInfo{adapter.peft                 ? "peft"
                     : adapter.library != nullptr ? adapter.library->name
                                                  : "maxtext",
                     adapter.rank(),
                     adapter.settings.alpha(),
                     {targets.begin(), targets.end()},
                     adapter.settings.quantize(),
                     adapter.settings.base(),
                     content == Content::kFactorsAndBase};
} catch (const Error& error) {
  if (!is_about_input(error)) throw;
  notes.push_back("as an adapter, it cannot be converted or merged: " + first_line(error));
  return std::nullopt;
}

std::string flaw_of(const Checkpoint& checkpoint) {
  const bool claims_adapter =
      checkpoint.files.contains(kAdapterConfigFile) ||
      (is_step_alone(checkpoint.tree) && Settings(checkpoint)["enable_lora"].is_true());
  const auto is_trained = [](const Leaf& leaf) {
    return leaf.tensor && leaf.tensor.bytes() > 0 && leaf.tensor.rank() > 0;
  };
  if (claims_adapter && std::ranges::none_of(checkpoint.tree, is_trained))
    return "it is saved as an adapter, and holds no LoRA factors";
  const std::optional<Error> refusal = refusal_of([&] {
    if (content_of(checkpoint) == Content::kNoAdapter) return;
    const Adapter adapter(checkpoint, {});
    if (adapter.library != nullptr) return require_library_pairs(adapter.factors);
    adapter.peft ? adapter.peft->require_pairs() : void(adapter.flat_factors(std::nullopt, 1));
  });
  // An unsupported kind of adapter does not count as flawed.
  return refusal && refusal->kind() == Error::Kind::kMismatch ? refusal->what() : "";
}

std::string rank_key(const std::string& kernel) { return "lora.rank." + kernel; }

std::optional<Checkpoint> open_recorded_base(const Checkpoint& adapter, const Settings& settings) {
  for (const Location& place : places_of_base(adapter.location, settings.base())) {
    if (auto base = probe([&] { return std::optional(open_checkpoint(place)); })) return base;
  }
  return std::nullopt;
}

std::vector<std::string> settle_choices(const Adapter& adapter, ResolvedModel& resolved,
                                        const Checkpoint* original, const Resources& resources) {
  BoundRecipe& model = resolved.model;
  ConversionRecord record = ConversionRecord::read(adapter.checkpoint.provenance);
  if (const Value base = adapter.settings["base"]; record.family.empty() && base["choices"].is_true()) {
    record.family = base["family"].plain();
    for (const auto& [choice, form] : base["choices"].map()) record.choices[choice] = form.plain();
  }
  record.apply_to(model);
  model.check_refusals({}, Naming::kMaxText);
  if (model.open_choices().empty()) return {};

  const std::optional<Checkpoint> base = open_recorded_base(adapter.checkpoint, adapter.settings);
  if (base && holds_maxtext_model(base->tree)) {
    const auto weights = probe([&] {
      return load_weights(*base, resolved, {.measures = true, .original = original, .resources = resources});
    });
    if (weights && weights->model.open_choices().empty()) {
      model.choose(weights->model.hidden_choices());
      return {"the ordering of its weights is that of its base " + base->location.shown()};
    }
  }
  if (const std::optional<Checkpoint> named = named_checkpoint(resolved.config_path))
    model.choose(recorded_forms(*named, model));
  return {};
}

void require_settled(const FactorMap& factors, const BoundRecipe& model) {
  for (const std::string& path : unsettled_paths(model)) {
    if (factors.contains(path)) throw model.unsettled();
  }
}

ResolvedModel model_of(const Adapter& adapter, ModelOptions options) {
  std::vector<std::string> notes;
  Checkpoint described{.files = adapter.checkpoint.files, .provenance = adapter.checkpoint.provenance};
  if (options.config.empty() && options.model.empty() && !described.files.contains(kConfigFile)) {
    options.config = base_with_config(adapter);
    if (options.config.empty()) {
      const std::string base = adapter.settings.base();
      throw advise(
          invalid("it is a {} adapter, and nothing here says which model it is for{}",
                  adapter.peft ? "PEFT" : "LoRA",
                  base.empty() ? "" : ": it names its base only as " + printable(base)),
          "",
          "pass --config with the base model's config.json or its folder, or --model with its MaxText name");
    }
    notes.push_back(
        fmt::format("used the config of {}, which the adapter names as its base", printable(options.config)));
  }
  if (ConversionRecord::read(described.provenance).family.empty())
    described.provenance = named_checkpoint(options.config).value_or(Checkpoint()).provenance;
  ResolvedModel resolved = require_model(described, options);
  // An import chooses its forms, and an export has to know them.
  ConversionRecord record = ConversionRecord::read(described.provenance);
  if (!adapter.peft) {
    const Forms hidden = resolved.model.hidden_choices();
    std::erase_if(record.choices, [&](const auto& choice) { return hidden.contains(choice.first); });
  }
  if (record.family == resolved.model.recipe().name && adapter.peft) record.apply_to(resolved.model);
  if (record.family == resolved.model.recipe().name) resolved.model.choose(record.choices);
  if (adapter.is_maxtexts()) append(notes, settle_choices(adapter, resolved, nullptr, {}));
  resolved.model.check_refusals({}, Naming::kMaxText);
  resolved.notes.insert(resolved.notes.begin(), notes.begin(), notes.end());
  return resolved;
}

void choose_loaded_prefix(BoundRecipe& model) {
  const auto choice = std::ranges::find(model.recipe().choices, "prefix", &Choice::name);
  if (choice == model.recipe().choices.end()) return;
  const std::string form = model.variable("peft_prefix").plain();
  if (std::ranges::count(choice->forms, form, &Choice::Form::name) > 0) model.choose({{choice->name, form}});
}

std::vector<Mapping> plain_mappings(const BoundRecipe& model, bool all_forms) {
  std::vector<Mapping> all;
  std::set<std::string> names;
  const auto add = [&](const BoundRecipe& form) {
    for (Mapping& mapping : with_plain_names(form.mappings())) {
      if (names.insert(mapping.hf_name(0, 0)).second) all.push_back(std::move(mapping));
    }
  };
  add(model);
  if (!all_forms) return all;
  Forms chosen = model.choices();
  const Forms hidden = model.hidden_choices();
  for (const Choice& choice : model.recipe().choices) {
    for (const Choice::Form& form : choice.forms) {
      if (form.name == chosen[choice.name] || !form.prefixes.empty() || hidden.contains(choice.name))
        continue;
      BoundRecipe other = model;
      other.choose({{choice.name, form.name}});
      refusal_of([&] { add(other); });  // The config's sizes may rule this form out.
    }
  }
  return all;
}

std::vector<Mapping> plain_mappings(BoundRecipe model, const Library& library) {
  model.set_multimodal(model.has_tower());
  return with_plain_names(model.mappings(library));
}

Shapes shapes_of(std::span<const Mapping> mappings) {
  Shapes shapes;
  for (const Leaf& leaf : expected_hf(mappings, DType::kFloat32))
    shapes.emplace(leaf.path[0].text, leaf.tensor.shape());
  return shapes;
}

FactorMap map_all(std::span<const Mapping> mappings, Naming naming, FactorMap& factors) {
  FactorMap result;
  for (const Mapping& mapping : mappings) {
    if (!factors.empty()) map_factors(mapping, naming, factors, result);
  }
  return result;
}

void require_kernels(const FactorMap& factors, std::span<const Mapping> mappings) {
  std::map<std::string, Shape> kernels;
  for (const Leaf& leaf : expected_maxtext(mappings, DType::kFloat32))
    kernels.emplace(join(leaf.path), leaf.tensor.shape());
  for (const auto& [name, pair] : factors) {
    if (!kernels.contains(name))
      throw of_another_model("the model has no {}, which has LoRA factors", printable(name));
    static_cast<void>(input_axes(name, kernels.at(name), pair));
  }
}

}  // namespace tensorferry::lora
