#include "ops/convert/translate.h"

#include "core/error.h"
#include "core/text.h"
#include "format/hf/config.h"
#include "format/hf/quantized.h"
#include "format/model_files.h"
#include "lora/convert.h"
#include "lora/maxtext_factors.h"
#include "lora/merge.h"
#include "match/match.h"
#include "weights/cast.h"
#include "weights/load.h"

namespace tensorferry {
namespace {

bool has_key(const Tree& tree, std::string_view part) {
  return std::ranges::any_of(tree, [&](const Leaf& leaf) {
    return leaf.tensor && std::ranges::any_of(leaf.path, [&](const Key& key) {
             return key.text.find(part) != std::string::npos;
           });
  });
}

// An option that means nothing to a Hugging Face model says that a MaxText checkpoint is to stay one.
Target default_target(bool is_maxtext, const ConvertOptions& options) {
  const bool stays = options.layout || options.params_only || options.orbax != OrbaxOptions();
  return is_maxtext && !stays ? Target::kHuggingFace : Target::kMaxText;
}

class Translator {
 public:
  Translator(Checkpoint source, const ConvertOptions& options)
      : source_(std::move(source)),
        options_(options),
        dtype_(requested_dtype(options.dtype)),
        record_(ConversionRecord::read(source_.provenance)),
        maxtext_(unwrap_weights(source_.tree)),
        content_(lora::content_of(source_)) {
    out_.to = options.to.value_or(default_target(maxtext_.has_value(), options));
    if (content_ == Content::kFactors && out_.to == Target::kHuggingFace) out_.to = Target::kPeft;
  }

  Converted run() && {
    const bool rounds =
        !options_.adapter.path.empty() || (dtype_ && dtype_ != DType::kFloat32) || record_.rounded;
    merge_adapter();
    out_.files = source_.files;
    out_.provenance = source_.provenance;
    if (out_.to == Target::kPeft) {
      lora::export_adapter({std::move(source_), options_.adapter}, options_, out_);
    } else if (content_ == Content::kPeft && out_.to == Target::kMaxText) {
      lora::import_adapter({std::move(source_), options_.adapter}, options_, out_);
      state_layout();
    } else if (out_.to == Target::kHuggingFace) {
      if (options_.layout) out_.notes.emplace_back("--layout has no effect on a Hugging Face model");
      maxtext_ ? export_model() : keep_tree();
    } else if (maxtext_) {
      rearrange_model();
    } else if (out_.to == Target::kMaxText) {
      import_model();
    } else {
      keep_tree();
    }
    out_.provenance.merge(ConversionRecord{.rounded = rounds}.write());
    return std::move(out_);
  }

 private:
  using Content = lora::Content;

  // Merges the adapter that is named, or one that an export would otherwise drop.
  void merge_adapter() {
    const AdapterOptions& given = options_.adapter;
    const bool is_named = !given.path.empty();
    const bool keeps_tree = out_.to == Target::kOrbax || out_.to == Target::kSafetensors;
    const bool has_settings = given.alpha || !given.quantize.empty();
    if (is_named && out_.to == Target::kPeft) {
      throw advise(invalid("--adapter gives a whole model, and --to peft an adapter"), "",
                   "export the adapter alone: tensorferry convert ADAPTER DST --to peft --config BASE");
    }
    if (!is_named && content_ == Content::kPeft && out_.to != Target::kMaxText &&
        (!keeps_tree || has_settings)) {
      throw advise(
          invalid("it is a PEFT adapter, not a model"), "",
          "convert it with --to maxtext, or merge it: tensorferry convert BASE DST --adapter ADAPTER");
    }
    if (content_ == Content::kNoAdapter && !is_named && (has_settings || out_.to == Target::kPeft)) {
      throw advise(invalid("it holds no LoRA factors, which --to peft, --lora-alpha and --quantize are for"),
                   "", "to merge an adapter into it, name that with --adapter");
    }
    if (!is_named && (content_ != Content::kFactorsAndBase || out_.to != Target::kHuggingFace)) return;
    out_.config = lora::merge_named(source_, options_, out_);
    maxtext_ = unwrap_weights(source_.tree);
    // Its `step` is not the source's.
    if (maxtext_) maxtext_->left_out.clear();
    content_ = Content::kNoAdapter;
  }

  ResolvedModel required_model() {
    return adopt(require_model(source_, options_.model, Prefer::kCarried, out_.config));
  }

  ResolvedModel adopt(ResolvedModel resolved) {
    resolved.model.scope().set("multimodal", options_.multimodal);
    out_.family = resolved.model.recipe().name;
    out_.files = resolved.files;
    if (!resolved.config_is_carried) out_.config = resolved.config_text;
    append(out_.notes, resolved.notes);
    return resolved;
  }

  std::optional<ResolvedModel> optional_model() {
    std::optional<ResolvedModel> resolved = model_if_known(source_, options_.model, out_.config);
    return resolved ? std::optional(adopt(std::move(*resolved))) : std::nullopt;
  }

  void give_arguments(BoundRecipe& model) {
    out_.maxtext_args = model.arguments();
    out_.maxtext_args.emplace_back("override_model_config=true");
    append(out_.warnings, model.messages(model.recipe().warnings));
  }

  void state_layout() {
    if (out_.layout)
      out_.maxtext_args.push_back(fmt::format("scan_layers={}", out_.layout == Layout::kScanned));
  }

  void import_model() {
    // Hugging Face's names are one key each, with dots in it.
    if (source_.format == Checkpoint::Format::kOrbax && !has_key(source_.tree, ".")) {
      throw advise(invalid("it holds no model's weights under MaxText's or Hugging Face's names"), "",
                   "keep the tree as it is with --to orbax or --to safetensors");
    }
    ResolvedModel resolved = required_model();
    BoundRecipe& model = resolved.model;
    out_.provenance = import_weights(std::move(source_.tree), resolved, dtype_, out_).write();
    out_.layout = options_.layout.value_or(Layout::kScanned);
    out_.tree = wrap_weights(place_layers(std::move(out_.tree), model.plan(), *out_.layout));
    give_arguments(model);
    state_layout();
  }

  void export_model() {
    ResolvedModel resolved = required_model();
    if (!resolved.files.contains(kConfigFile)) {
      out_.notes.emplace_back(
          "config.json is that of MaxText's preset, and --model brings no tokenizer: copy one in, or pass "
          "the original model's folder with --config");
    }
    export_weights(std::move(*maxtext_), record_, resolved, dtype_, out_);
    out_.provenance = ConversionRecord{.user_recipe = resolved.user_recipe}.write();
  }

  // A tree that is no MaxText model keeps its names, so any family will do.
  void keep_tree() {
    const bool for_hf = out_.to == Target::kHuggingFace;
    std::optional<ResolvedModel> resolved = optional_model();
    if (!resolved && for_hf && !out_.files.contains(kConfigFile)) throw no_config(source_);
    const bool has_config = out_.config || out_.files.contains(kConfigFile);
    const bool lacks_layers = options_.layout && !layout_of(source_.tree);
    if (!for_hf && (lacks_layers || (options_.params_only && !has_config && content_ != Content::kPeft))) {
      throw invalid("{} is for a MaxText model, and this tree has no `decoder` with layers",
                    lacks_layers ? "--layout" : "--params-only");
    }
    if (const auto settings = content_ == Content::kPeft ? lora::config_file(source_) : std::nullopt) {
      // With a config.json the output would pass for a model, and its settings would not be read.
      out_.config.reset();
      out_.files.erase(kConfigFile);
      out_.files[kAdapterConfigFile] = *settings;
    }
    if (for_hf && resolved) warn_of_misfit(*resolved);
    out_.tree = std::move(source_.tree);
    // An optimizer's state has layers, though it holds no model.
    if (options_.layout) change_layout(resolved ? std::optional(resolved->model.plan()) : std::nullopt);
    if (!dtype_) return;
    const bool stays_quantized =
        !for_hf && std::ranges::any_of(out_.tree, is_quantization_scale, &Leaf::path);
    if (stays_quantized) {
      out_.notes.emplace_back(
          "packed weights and their scales stay as they are; --to hf with --dtype widens them");
    } else if (has_config && content_ != Content::kPeft) {
      const std::string text = out_.config ? *out_.config : read_config(out_.files.at(kConfigFile));
      const Value config = parse_config(text, kConfigFile);
      if (for_hf) dequantize_weights(quantization_of(config), out_);
      restate_config(text, config, *dtype_, std::nullopt, out_);
    }
    recast(out_.tree, *dtype_);
  }

  // No error: a model with another head, say, loads in transformers though no recipe has it.
  void warn_of_misfit(ResolvedModel& resolved) try {
    Converted sifted;
    sift_hf(source_.tree, resolved, sifted);
    BoundRecipe& model = resolved.model;
    require_match(sifted.tree, expected_hf(model.mappings(), nominal_dtype(model)), kMismatchSubject);
  } catch (const Error& error) {
    if (std::string_view(error.what()).starts_with(kMismatchSubject))
      out_.warnings.push_back(first_line(error) + "; `check --against` with the config lists them");
  }

  // MaxText's names on both sides.
  void rearrange_model() {
    std::optional<ResolvedModel> resolved = optional_model();
    const std::optional<LayerPlan> known = resolved ? std::optional(resolved->model.plan()) : std::nullopt;
    const bool for_maxtext = out_.to == Target::kMaxText;
    // Weights alone get the wrapping that `load_parameters_path` takes. More than weights keep theirs.
    const bool has_optimizer = has_key(source_.tree, "opt_state") || has_key(source_.tree, "optimizer");
    const bool is_more = has_optimizer || content_ != Content::kNoAdapter;
    std::optional<lora::Adapter> adapter;
    if (content_ != Content::kNoAdapter) adapter.emplace(source_, options_.adapter);
    const bool is_adapter = adapter && content_ == Content::kFactors;
    const bool is_loadable = std::ranges::any_of(
        source_.tree, [](const Leaf& leaf) { return leaf.path.front().text == "decoder"; });
    if (is_adapter && (options_.params_only || (for_maxtext && !(has_optimizer && is_loadable)))) {
      out_.tree = lora::wrap_factors(adapter->factors);
      append(out_.left_out, adapter->left_out);
    } else if (options_.params_only || (for_maxtext && !maxtext_->odd_wrapping.empty() && !is_more)) {
      out_.tree = wrap_weights(maxtext_->weights);
      append(out_.left_out, maxtext_->left_out);
      append(out_.notes, maxtext_->notes);
    } else {
      out_.tree = std::move(source_.tree);
    }
    if (dtype_) {
      recast(out_.tree, *dtype_);
      record_.odd_dtypes.clear();
    }
    if (for_maxtext || options_.layout) {
      change_layout(known);
    } else {
      out_.layout = layout_of(out_.tree);
    }
    if (resolved) record_.user_recipe = resolved->user_recipe;
    if (resolved && for_maxtext && !is_adapter) {
      describe(resolved->model);
    } else if (for_maxtext && !is_adapter) {
      out_.notes.emplace_back(
          "it has no config.json, so the arguments lack the model's name and sizes: add those of its run, or "
          "convert with --config or --model");
    }
    out_.provenance = record_.write();
    if (adapter) lora::keep_adapter(*adapter, is_adapter, known ? known->layers : 0, out_);
    if (for_maxtext) state_layout();
  }

  void change_layout(const std::optional<LayerPlan>& known) {
    FlatTree flat = flatten_layers(out_.tree, known);
    if (!flat.layout) return;
    out_.layout = options_.layout.value_or(*flat.layout);
    append(out_.notes, std::move(flat.notes));
    if (out_.layout == flat.layout && flat.old_naming.empty() && flat.odd_stacking.empty()) return;
    // Where the scheme is not known, the flat form is the unscanned layout all the same.
    if (!flat.plan && out_.layout == Layout::kUnscanned) flat.plan = {"uniform", std::ssize(flat.tree)};
    if (!flat.plan) {
      throw advise(invalid("its tree does not tell how this model arranges its layers"), "",
                   "say which model it is with --model or --config");
    }
    out_.tree = place_layers(std::move(flat.tree), *flat.plan, *out_.layout);
  }

  // The arguments come from the config, so they are given only if the weights bear it out.
  void describe(BoundRecipe& model) {
    Converted sifted;
    try {
      sift_maxtext(std::move(*maxtext_), record_, model, sifted);
      const Tree flat = flatten_layers(std::move(sifted.tree), model.plan()).tree;
      require_match(flat, expected_maxtext(model.mappings(), nominal_dtype(model)),
                    "the weights differ from it");
    } catch (const Error& error) {
      out_.warnings.push_back("MaxText's arguments cannot be taken from the config: " + first_line(error));
      out_.files = source_.files;
      if (options_.adapter.path.empty()) out_.config.reset();
      return;
    }
    give_arguments(model);
    append(out_.notes, model.messages(model.recipe().notes));
    if (record_.family.empty() && !options_.model.model.empty()) {
      // The name may have settled what the config cannot, and the way back will not have it.
      record_.family = model.recipe().name;
      record_.multimodal = options_.multimodal;
      record_.choices = model.choices();
    }
  }

  Checkpoint source_;
  const ConvertOptions& options_;
  std::optional<DType> dtype_;
  ConversionRecord record_;
  std::optional<Unwrapped> maxtext_;
  Content content_;
  Converted out_;
};

}  // namespace

std::optional<Layout> layout_of(const Tree& tree) {
  try {
    return flatten_layers(tree, std::nullopt).layout;
  } catch (const Error&) {
    return std::nullopt;  // A layout that is not known is no obstacle to a job that does not change it.
  }
}

Converted translate(Checkpoint source, const ConvertOptions& options, std::string_view verb) {
  const Location location = source.location;
  const bool is_preset =
      options.model.config.empty() && !source.files.contains(kConfigFile) && !options.model.model.empty();
  try {
    return Translator(std::move(source), options).run();
  } catch (const Error& error) {
    const bool may_be_other_size = is_preset && std::string_view(error.what()).starts_with(kMismatchSubject);
    throw advise(failure(verb, location, error), "",
                 may_be_other_size
                     ? "if it is not of the size that --model names, add --config with its config.json"
                     : "");
  }
}

Identity identify(const Checkpoint& checkpoint, const ModelOptions& model) {
  Identity identity;
  if (const auto resolved = model_if_known(checkpoint, model))
    identity.family = resolved->model.recipe().name;
  // Only MaxText's paths have more than one key, and a large model's names are not worth a copy.
  const auto is_nested = [](const Leaf& leaf) { return leaf.path.size() > 1; };
  if (std::ranges::any_of(checkpoint.tree, is_nested)) identity.layout = layout_of(checkpoint.tree);
  return identity;
}

}  // namespace tensorferry
