#include "ops/convert/translate.h"

#include <algorithm>

#include "core/text.h"
#include "format/any/open.h"
#include "format/hf/quantized.h"
#include "format/orbax/writer.h"
#include "lora/convert.h"
#include "lora/maxtext_factors.h"
#include "lora/merge.h"
#include "lora/merge_rest.h"
#include "maxtext/paths.h"
#include "ops/convert/average.h"
#include "store/extent.h"
#include "weights/copies.h"
#include "weights/drop.h"
#include "weights/fp8_kernels.h"
#include "weights/layout.h"
#include "weights/original.h"
#include "weights/tokenizer_files.h"
#include "weights/vocabulary.h"

namespace tensorferry {
namespace {

// An option that does not apply to a Hugging Face model implies that a MaxText checkpoint stays one.
Target default_target(bool is_maxtext, const ConvertOptions& options) {
  const bool stays = options.layout || options.params_only || orbax::needs_orbax(options.orbax);
  return is_maxtext && !stays ? Target::kHuggingFace : Target::kMaxText;
}

class Translator {
 public:
  Translator(Checkpoint source, const ConvertOptions& options)
      : source_(std::move(source)),
        options_(options),
        dtype_(requested_dtype(options.dtype)),
        record_(ConversionRecord::read(source_.provenance)),
        is_maxtext_(holds_maxtext_model(source_.tree)),
        library_(is_maxtext_ ? nullptr : library_of(source_.tree)),
        content_(lora::content_of(source_)),
        to_(options.to.value_or(library_ != nullptr && !options.layout
                                    ? Target::kHuggingFace
                                    : default_target(is_maxtext_, options))) {
    if (content_ == Content::kFactors && !options.to && to_ == Target::kHuggingFace) to_ = Target::kPeft;
    options_.to = to_;
  }

  Converted run(const Checkpoint* adapter) && {
    const bool rounds =
        !options_.adapter.path.empty() || (dtype_ && dtype_ != DType::kFloat32) || record_.rounded;
    if (options_.text_only && options_.multimodal)
      throw invalid("--text-only and --multimodal exclude each other");
    if (options_.text_only && (to_ != Target::kHuggingFace || !renames()))
      throw invalid("--text-only is for an export to Hugging Face, from MaxText or a library");
    if (!options_.model.allow.mismatch) require_indexed(source_);
    if ((!options_.drop.empty() || options_.vocab_size != 0) && options_.adapter.path.empty() &&
        !is_maxtext_ && renames())
      unchanged_ = source_;
    const std::vector<LeftOut> dropped = drop_tensors(source_.tree, options_.drop);
    if (options_.adapter.path.empty()) require_dropped(dropped, options_.drop);
    if (is_maxtext_ && !dropped.empty()) forget_dropped();
    merge_adapter(adapter);
    append(merged_.left_out, dropped);
    require_dropped(merged_.left_out, options_.drop);
    if (options_.vocab_size != 0) resize();
    if (to_ == Target::kHuggingFace && options_.layout)
      merged_.notes.emplace_back("--layout has no effect on a Hugging Face model");
    if (to_ == Target::kLibrary && options_.layout)
      throw invalid("--layout is for MaxText's layers, and {} has one layout",
                    library_named(options_.library).title);
    const bool is_adapter = content_ == Content::kPeft || content_ == Content::kFactors;
    if (to_ == Target::kPeft) {
      out_ = lora::export_adapter({std::move(source_), options_.adapter}, options_);
    } else if (to_ == Target::kMaxText && is_adapter && !is_maxtext_) {
      out_ = lora::import_adapter({std::move(source_), options_.adapter}, options_);
    } else if (to_ == Target::kLibrary && is_adapter) {
      const Library& library = library_named(options_.library);
      out_ = lora::adapter_for_library({std::move(source_), options_.adapter}, library,
                                       !library.own_factors.empty(), options_);
    } else if (renames()) {
      rename_weights();
    } else {
      keep_names();
    }
    if (!dropped.empty() && renames()) out_.provenance.erase("complete");
    if (out_.library != nullptr) out_.tree = wrap_library(std::move(out_.tree), *out_.library);
    out_.to = to_;
    out_.adapter = merged_.adapter;
    out_.files = with_named_tokenizer(std::move(out_.files), options_.model.tokenizer);
    out_.must_be_finite =
        to_ == Target::kHuggingFace || to_ == Target::kPeft || !options_.adapter.path.empty();
    if (to_ == Target::kHuggingFace || to_ == Target::kPeft) complete_files();
    if (to_ == Target::kMaxText && out_.layout) {
      std::erase(out_.maxtext_args, "scan_layers=false");
      out_.maxtext_args.push_back(fmt::format("scan_layers={}", out_.layout == Layout::kScanned));
    }
    out_.provenance.merge(ConversionRecord{.rounded = rounds}.write());
    merged_.add(out_);
    static_cast<Findings&>(out_) = merged_;
    return std::move(out_);
  }

 private:
  using Content = lora::Content;

  [[nodiscard]] bool renames() const {
    if (to_ == Target::kHuggingFace) return is_maxtext_ || library_ != nullptr;
    return to_ == Target::kLibrary || (to_ == Target::kMaxText && !is_maxtext_);
  }

  // The record must not vouch for a tower or a prediction layer that --drop has removed.
  void forget_dropped() {
    record_.complete = false;
    source_.provenance.erase("complete");
    if (std::ranges::any_of(source_.tree, is_in_tower)) return;
    record_.multimodal = false;
    source_.provenance.erase("multimodal");
  }

  void complete_files() {
    for (const auto& [name, file] : out_.files) {
      if (!options_.model.allow.mismatch && holds_lfs_pointer(file))
        throw advise(lfs_pointer_error(file.shown()), {}, "or, to carry it as it is, add --allow mismatch");
    }
    if (to_ != Target::kHuggingFace) return;
    if (!has_tokenizer(out_.files))
      out_.notes.emplace_back("the output has no tokenizer: --tokenizer DIR adds one");
    if (!record_.has_trained_tokenizer && options_.model.tokenizer.empty()) return;
    const std::string config = out_.config ? *out_.config : read_config(out_.files.at(kConfigFile));
    out_.generation_config = stopping_at_end_token(out_.files, parse_config(config, kConfigFile));
    if (!out_.generation_config) return;
    out_.files.erase(kGenerationConfigFile);
    out_.notes.emplace_back("generation_config.json now also stops at the tokenizer's end token");
  }

  // Merges the adapter that is named, or one that an export would otherwise drop.
  void merge_adapter(const Checkpoint* opened_adapter) {
    const AdapterOptions& given = options_.adapter;
    const bool is_named = !given.path.empty();
    const bool keeps_tree = to_ == Target::kOrbax || to_ == Target::kSafetensors;
    const bool has_settings = given.alpha || !given.quantize.empty();
    if (is_named && to_ == Target::kPeft) {
      throw advise(invalid("--adapter gives a whole model, and --to peft an adapter"), "",
                   "export the adapter alone: tensorferry convert ADAPTER DST --to peft --config BASE");
    }
    if (!is_named && content_ == Content::kPeft && to_ != Target::kMaxText && to_ != Target::kLibrary &&
        (!keeps_tree || has_settings)) {
      throw advise(
          invalid("it is a PEFT adapter, not a model"), "",
          "convert it with --to maxtext, or merge it: tensorferry convert BASE DST --adapter ADAPTER");
    }
    if (!is_named && content_ == Content::kFactors && to_ == Target::kHuggingFace) {
      throw advise(invalid("it is an adapter, and --to hf writes a whole model"), "",
                   "merge it into its base: tensorferry convert BASE DST --to hf --adapter ADAPTER; or "
                   "export it alone with --to peft");
    }
    if (content_ == Content::kNoAdapter && !is_named && (has_settings || to_ == Target::kPeft)) {
      throw advise(invalid("it holds no LoRA factors, which --to peft, --lora-alpha and --quantize are for"),
                   "", "to merge an adapter into it, name that with --adapter");
    }
    if (!is_named && (content_ != Content::kFactorsAndBase || !renames())) return;
    if (is_named && !is_maxtext_ && library_ == nullptr && renames()) unmerged_ = source_;
    merged_ = lora::merge_named(source_, options_, opened_adapter);
    // The merged tree's `step` is not the source's, so an export does not name it as left out.
    if (is_maxtext_ && renames())
      std::erase_if(source_.tree, [](const Leaf& leaf) { return leaf.path == Path{{"step"}}; });
    content_ = Content::kNoAdapter;
    record_ = ConversionRecord::read(source_.provenance);
  }

  void resize() {
    if (content_ != Content::kNoAdapter) {
      throw advise(invalid("--vocab-size is for a model, and this holds an adapter"), {},
                   "merge it as you resize: tensorferry convert BASE DST --adapter ADAPTER --vocab-size N");
    }
    merged_.add(resize_vocabulary(source_, merged_.config, options_));
    record_ = ConversionRecord::read(source_.provenance);
  }

  [[nodiscard]] LoadOptions load_options() const {
    return {.multimodal = options_.multimodal ? std::optional(true) : std::nullopt,
            .dtype = dtype_,
            .measures = true,
            .resources = options_.resources};
  }

  // Converts the weights from one naming to another.
  void rename_weights() {
    // Hugging Face's names are one key each, with dots in it.
    const auto has_dots = [](const Leaf& leaf) {
      return leaf.tensor && join(leaf.path).find('.') != std::string::npos;
    };
    if (!is_maxtext_ && library_ == nullptr && source_.format == Checkpoint::Format::kOrbax &&
        std::ranges::none_of(source_.tree, has_dots)) {
      throw advise(invalid("it holds no model's weights under MaxText's or Hugging Face's names"), "",
                   "keep the tree as it is with --to orbax or --to safetensors");
    }
    const bool is_original = source_.format == Checkpoint::Format::kHuggingFace &&
                             options_.adapter.path.empty() && options_.vocab_size == 0;
    const ConversionRecord record{.origin = is_original ? source_.location.resolved().path : "",
                                  .original = record_.original,
                                  .original_sums = record_.original_sums};
    std::optional<Original> original;
    LoadOptions how = load_options();
    how.is_export = how.edits_config = is_maxtext_;
    std::shared_ptr<const ModelWeights> weights;
    try {
      ResolvedModel resolved = require_model(source_, options_.model, Prefer::kCarried, merged_.config);
      if (to_ == Target::kHuggingFace) how = original.emplace(source_, resolved, options_).adjusted(how);
      weights = load_weights(source_, std::move(resolved), how);
    } catch (const Error& error) {
      if (!is_about_input(error) || error.fix().empty()) throw;
      throw advise(error, {}, "or copy the tensors as they are with --to orbax or --to safetensors");
    }
    if (original) {
      out_ = export_hf(*weights, dtype_);
      lora::merge_into_rest(original->complete(*weights, out_), options_, merged_, out_);
      if (!dtype_ && options_.scheme.empty()) export_fp8_kernels(*weights, out_);
    } else if (to_ == Target::kLibrary) {
      out_ = export_library(*weights, library_named(options_.library), dtype_, options_.resources);
    } else {
      out_ =
          export_maxtext(*weights, layout_for(weights->model, options_.layout), dtype_, options_.resources);
      add_arguments(*weights, out_);
      if (!options_.dry_run) append(out_.warnings, differing_copies(*weights, options_.resources));
    }
    if (to_ == Target::kHuggingFace) return;
    if (weights->naming == Naming::kHuggingFace && !options_.dry_run)
      out_.provenance.merge(record_of_source(*weights).write());
    out_.provenance.merge(record.write());
  }

  // An export will find the source as it is stored, whatever --drop and --vocab-size have made of it.
  [[nodiscard]] ConversionRecord record_of_source(const ModelWeights& weights) {
    const auto record_of = [&](const std::optional<Checkpoint>& earlier) {
      const auto stored =
          earlier ? probe([&] { return load_weights(*earlier, weights, load_options()); }) : nullptr;
      return record_as_original(stored ? *earlier : source_, stored ? *stored : weights,
                                /*only_samples=*/false, options_.resources);
    };
    ConversionRecord record = record_of(unchanged_);
    if (!unmerged_ || record.original.empty()) return record;
    for (const auto& [part, sums] : record_of(unmerged_).original_sums) {
      const auto is_its = [start = part](const LeftOut& leaf) { return leaf.name.starts_with(start); };
      if (record.original_sums[part] == sums || std::ranges::none_of(weights.findings.left_out, is_its))
        continue;
      out_.warnings.push_back(
          fmt::format("the adapter also changes {}, which the output lacks. To export the whole model later, "
                      "merge the adapter with --to hf, and pass that to --config",
                      printable(part)));
      record.original = fmt::format("the merge of {} into {}", options_.adapter.path, record.original);
      break;
    }
    return record;
  }

  // This works for any family. The model is needed only for the report's name and for options that change the
  // tree.
  void keep_names() {
    resolved_ = model_if_known(source_, options_.model, merged_.config);
    out_.files = source_.files;
    out_.config = merged_.config;
    if (resolved_) out_ = output_for(*resolved_);
    out_.provenance = source_.provenance;
    if (const auto settings = content_ == Content::kPeft ? lora::config_file(source_) : std::nullopt) {
      // With a config.json the output would be mistaken for a model, and the adapter's settings would be
      // ignored.
      out_.config.reset();
      out_.files.erase(kConfigFile);
      out_.files[kAdapterConfigFile] = *settings;
    }
    const AdapterOptions& adapter = options_.adapter;
    const bool is_changed = options_.layout || dtype_ || options_.params_only || !adapter.path.empty() ||
                            adapter.alpha || !adapter.quantize.empty() || options_.vocab_size != 0;
    if (!is_changed && (to_ == Target::kOrbax || to_ == Target::kSafetensors)) return copy_plainly();
    if (library_ != nullptr && options_.params_only)
      throw advise(invalid("--params-only is for a MaxText model, and this is one of {}", library_->title),
                   {}, fmt::format("--to {} keeps only its weights", library_->name));
    if (to_ != Target::kHuggingFace) return is_maxtext_ ? rearrange_maxtext() : change_other_tree();
    if (!out_.config && !out_.files.contains(kConfigFile))
      throw advise(no_config(source_), {}, "or copy the tensors with --to safetensors");
    require_expressed(record_, options_.model.allow);
    reexport_hf(std::move(source_), resolved_, options_, out_);
  }

  void copy_plainly() {
    if (resolved_) out_.provenance.merge(ConversionRecord{.user_recipe = resolved_->user_recipe}.write());
    if (is_maxtext_) out_.layout = layout_of(source_.tree);
    // safetensors has no step metadata, where a run keeps its adapter's settings.
    if (const std::string settings = lora::Settings(source_).json();
        (is_maxtext_ || library_ != nullptr) && settings != "{}")
      out_.provenance[lora::kRecord] = settings;
    out_.tree = std::move(source_.tree);
  }

  void change_other_tree() {
    const bool has_config = out_.config || out_.files.contains(kConfigFile);
    const bool lacks_layers = options_.layout && !layout_of(source_.tree);
    if (lacks_layers || (options_.params_only && !has_config && content_ != Content::kPeft)) {
      throw invalid("{} is for a MaxText model, and this tree has no `decoder` with layers",
                    lacks_layers ? "--layout" : "--params-only");
    }
    if (library_ != nullptr && content_ != Content::kNoAdapter)
      out_.provenance[lora::kRecord] = lora::Adapter(source_, options_.adapter).settings.json();
    out_.tree = std::move(source_.tree);
    // An optimizer's state has layers, though it holds no model.
    if (options_.layout) change_layout(plan_of(resolved_));
    if (!dtype_) return;
    if (std::ranges::any_of(out_.tree, is_quantization_scale, &Leaf::path)) {
      out_.notes.emplace_back(
          "packed weights and their scales stay as they are; --to hf with --dtype dequantizes them");
    } else if (has_config) {
      const std::string text = out_.config ? *out_.config : read_config(out_.files.at(kConfigFile));
      restate_config(text, parse_config(text, kConfigFile), dtype_, std::nullopt, out_);
    }
    cast_tree(out_.tree, *dtype_, resolved_);
  }

  void rearrange_maxtext() {
    const std::optional<LayerPlan> known = plan_of(resolved_);
    const bool for_maxtext = to_ == Target::kMaxText;
    std::optional<lora::Adapter> adapter;
    if (content_ != Content::kNoAdapter) adapter.emplace(source_, options_.adapter);
    const bool is_adapter = content_ == Content::kFactors;
    select_leaves(adapter);
    if (dtype_) {
      cast_tree(out_.tree, *dtype_, resolved_);
      record_.odd_dtypes.clear();
    }
    if (for_maxtext || options_.layout) {
      change_layout(known);
    } else {
      out_.layout = layout_of(out_.tree);
    }
    if (resolved_) record_.user_recipe = resolved_->user_recipe;
    if (for_maxtext && !is_adapter) describe();
    out_.provenance = record_.write();
    out_.to = to_;
    if (adapter) lora::keep_adapter(*adapter, is_adapter, known ? known->layers : 0, out_);
  }

  // Weights or factors alone get the wrapping that MaxText loads them from. A training state keeps its own.
  void select_leaves(const std::optional<lora::Adapter>& adapter) {
    out_.tree = source_.tree;
    if (to_ != Target::kMaxText && !options_.params_only) return;
    const Unwrapped unwrapped = unwrap_weights(source_.tree).value_or(Unwrapped{});
    const bool is_training = has_optimizer(source_.tree) && !options_.params_only;
    const auto is_at_top = [](const Leaf& leaf) { return leaf.path.front().text == "decoder"; };
    if (adapter && content_ == Content::kFactors) {
      if (is_training && std::ranges::any_of(source_.tree, is_at_top)) return;
      out_.tree = lora::wrap_factors(adapter->factors);
      append(out_.left_out, adapter->left_out);
    } else if (options_.params_only || (!unwrapped.odd_wrapping.empty() && !is_training && !adapter)) {
      out_.tree = wrap_weights(unwrapped.weights);
      out_.add(unwrapped);
    }
  }

  void change_layout(const std::optional<LayerPlan>& known) {
    FlatTree flat = flatten_layers(out_.tree, known);
    if (!flat.layout) return;
    out_.layout = options_.layout.value_or(*flat.layout);
    append(out_.notes, std::move(flat.notes));
    if (out_.layout == flat.layout && flat.old_naming.empty() && flat.odd_stacking.empty()) return;
    // Even if the pattern is unknown, the flat form serves as the unscanned layout.
    if (!flat.plan && out_.layout == Layout::kUnscanned) flat.plan = uniform_plan(std::ssize(flat.tree));
    if (!flat.plan) {
      throw advise(invalid("its tree does not tell how this model arranges its layers"), "",
                   "say which model it is with --model or --config");
    }
    out_.tree = place_layers(std::move(flat.tree), *flat.plan, *out_.layout);
  }

  // MaxText's arguments come from the config, so they are given only if the weights match it.
  void describe() {
    if (!resolved_) {
      out_.notes.emplace_back(
          "it has no config.json, so the arguments lack the model's name and sizes: add those of its run, or "
          "convert with --config or --model");
      return;
    }
    std::shared_ptr<const ModelWeights> weights;
    std::optional<Error> refusal =
        refusal_of([&] { weights = load_weights(source_, *resolved_, load_options()); });
    if (weights && !weights->fit.ok()) refusal = about("the weights differ from it", weights->misfit());
    if (!refusal && !weights->model.open_choices().empty()) refusal = weights->model.unsettled();
    if (refusal) {
      out_.warnings.push_back("MaxText's arguments cannot be taken from the config: " + first_line(*refusal));
      out_.files = source_.files;
      if (options_.adapter.path.empty() && options_.vocab_size == 0) out_.config.reset();
      return;
    }
    if (out_.layout) out_.layout = layout_for(weights->model, out_.layout);
    add_arguments(*weights, out_);
    append(out_.notes, weights->model.notes());
    if (record_.family.empty() &&
        (!options_.model.model.empty() || !weights->model.hidden_choices().empty())) {
      // A name or a measurement may have decided what the config cannot, and converting back will have
      // neither.
      record_.family = out_.family;
      record_.multimodal = options_.multimodal;
      record_.choices = weights->model.choices();
    }
  }

  Checkpoint source_;
  std::optional<Checkpoint> unchanged_;  // the source before --drop and --vocab-size
  std::optional<Checkpoint> unmerged_;   // a Hugging Face source before the merge
  ConvertOptions options_;
  std::optional<DType> dtype_;
  ConversionRecord record_;
  bool is_maxtext_;
  const Library* library_;  // the one whose names the source has, or null
  Content content_;
  Target to_;
  lora::Merged merged_;
  std::optional<ResolvedModel> resolved_;
  Converted out_;
};

}  // namespace

Converted translate(Checkpoint source, const ConvertOptions& options, const Checkpoint* adapter) {
  return trying_to("convert", source.location,
                   [&] { return Translator(std::move(source), options).run(adapter); });
}

OpenedSource open_source(const Location& source, ConvertOptions& options) {
  if (!options.average.empty()) {
    std::vector<Checkpoint> steps = open_averaged_steps(source, options);
    Checkpoint newest = std::move(steps.back());
    steps.pop_back();
    options.selection.step = newest.step;
    return {std::move(newest), std::move(steps)};
  }
  Checkpoint checkpoint =
      open_checkpoint(source, {options.selection.step, options.selection.item, keeps_step(options)});
  options.selection.step = checkpoint.step;
  return {base_or_itself(std::move(checkpoint), options)};
}

Checkpoint base_or_itself(Checkpoint checkpoint, ConvertOptions& options) {
  // PEFT would put the adapter on a base that has its own config, and not the run's.
  const bool needs_model = options.to ? options.to == Target::kHuggingFace
                                      : default_target(true, options) == Target::kHuggingFace &&
                                            ConversionRecord::read(checkpoint.provenance).run_changed;
  if (!needs_model || !options.adapter.path.empty() ||
      lora::content_of(checkpoint) != lora::Content::kFactors)
    return checkpoint;
  const lora::Settings settings(checkpoint);
  std::optional<Checkpoint> base = lora::open_recorded_base(checkpoint, settings);
  // Only the sums can tell that the folder of that name still holds the base.
  if (!base || !settings["base"]["sums"].is_true()) return checkpoint;
  options.to = Target::kHuggingFace;
  options.adapter.path = checkpoint.location.path;
  base->notes = std::move(checkpoint.notes);
  return std::move(*base);
}

}  // namespace tensorferry
