#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/text.h"
#include "engine/compare.h"
#include "engine/spill.h"
#include "lora/merger.h"
#include "maxtext/borrowed.h"
#include "maxtext/paths.h"
#include "store/scratch.h"
#include "view/gather.h"
#include "view/views.h"
#include "weights/drop.h"
#include "weights/ordering.h"
#include "weights/tokenizer_files.h"

namespace tensorferry::lora {

Merger::Merger(Checkpoint& base, Adapter adapter, const ConvertOptions& options)
    : base_(base),
      adapter_(std::move(adapter)),
      options_(options),
      // A library has Hugging Face's values under other names.
      to_(options.to == Target::kLibrary ? Target::kHuggingFace : options.to.value_or(Target::kMaxText)),
      dtype_(requested_dtype(options.dtype)),
      alpha_(adapter_.settings.required_alpha()),
      quantization_(adapter_.settings.quantization()),
      maxtext_(unwrap_weights(base.tree)),
      library_(maxtext_ ? std::nullopt : unwrap_library(base.tree)) {}

Merged Merger::run() && {
  adapter_.require_only_factors();
  // A stack of factors is read a layer at a time, and each such read would decode all of its chunks.
  for (Leaf& leaf : adapter_.factors) {
    const Source& source = source_of(leaf.tensor);
    const bool is_costly = source.access() != Source::Access::kRandom || source.is_remote();
    if (is_costly && leaf.tensor.rank() > 2 && leaf.tensor.bytes() >= kWindowBytes)
      leaf.tensor = decoded_once(leaf.tensor, scratch_folder(options_.resources.scratch));
  }
  find_model();
  maxtext_ ? merge_into_maxtext(*maxtext_) : library_ ? merge_into_library(*library_) : merge_into_hf();
  report();
  take_trained_files();
  if (config_ != original_config_) out_.config = config_text(config_);
  return std::move(out_);
}

void Merger::find_model() {
  const ModelFiles& own = adapter_.checkpoint.files;
  if (!base_.files.contains(kConfigFile) && own.contains(kConfigFile) && options_.model.model.empty())
    base_.files[kConfigFile] = own.at(kConfigFile);
  const bool crosses = maxtext_ ? !adapter_.is_maxtexts() : library_ || !adapter_.peft;
  resolved_ = crosses ? require_model(base_, options_.model) : model_if_known(base_, options_.model);
  if (resolved_) {
    config_ = resolved_->model.config();
  } else if (base_.files.contains(kConfigFile)) {
    config_ = load_config(base_.files.at(kConfigFile));
  }
  original_config_ = config_;
  take_run_config();
  if (adapter_.library == nullptr) return;
  // A base that the library trained is found to need the same changes when it is loaded.
  const ConversionRecord trained = ConversionRecord::read(adapter_.checkpoint.provenance);
  if (library_ && library_->library == adapter_.library &&
      ConversionRecord::read(base_.provenance).family.empty())
    return;
  append(out_.warnings, follow_library(*adapter_.library, trained, resolved_.value()));
  config_ = resolved_.value().model.config();
}

// A run may have changed what the base's config says, such as the rotary base.
void Merger::take_run_config() {
  const ConversionRecord run = ConversionRecord::read(adapter_.checkpoint.provenance);
  const ModelFiles& own = adapter_.checkpoint.files;
  if (run.run_flags.empty() || !own.contains(kConfigFile) || !resolved_) return;
  const Value trained = load_config(own.at(kConfigFile));
  const bool is_overruled = options_.model.allow.mismatch && !options_.model.config.empty();
  if (!is_overruled && !computes_same(resolved_->model, trained)) {
    resolved_->model.set_config(config_ = trained);
    out_.notes.emplace_back(
        "the adapter's run computed another model than the base's config describes, so its own config is "
        "used");
  }
  for (const char* key : {"run.flags", "run.inexact", "run.changed"}) base_.provenance.erase(key);
  base_.provenance.merge(
      ConversionRecord{.run_flags = run.run_flags, .run_inexact = run.run_inexact}.write());
}

std::shared_ptr<const ModelWeights> Merger::load_base(Checkpoint base, const LoadOptions& options) {
  BoundRecipe& model = resolved_.value().model;
  auto weights = load_weights(std::move(base), *resolved_, options);
  if (options.measures && weights->record.family.empty()) append(out_.notes, weights->findings.notes);
  model = weights->model;
  mappings_ = plain_mappings(model, true);
  for (const Mapping& mapping : mappings_) {
    for (const std::string& path : mapping.maxtext) rules_.emplace(path, &mapping);
    for (std::size_t part = 0; part < mapping.hf.size(); ++part) {
      for (std::int64_t i = 0; i < mapping.members(); ++i) rules_.emplace(mapping.hf_name(part, i), &mapping);
    }
  }
  return weights;
}

const Mapping* Merger::rule_of(const std::string& name) const {
  return rules_.contains(name) ? rules_.at(name) : nullptr;
}

const Tensor& Merger::weight(const std::string& name) const {
  if (weights_.contains(name)) return weights_.at(name);
  throw advise(mismatch("the model has no {}, which the adapter changes", printable(name)),
               "the adapter was trained on another model, or the checkpoint holds its weights quantized.");
}

void Merger::find_embedding(const Shapes& shapes) {
  const Value fields = text_fields(config_, {});
  for (const auto& [name, shape] : shapes) {
    const bool is_table = shape.size() == 2 && fields["vocab_size"] == Value(shape[0]) && name != kHead;
    if (is_table && !shapes.contains(kEmbedding)) embedding_ = name;
  }
  const Value stated = config_["tie_word_embeddings"].is_null() ? fields["tie_word_embeddings"]
                                                                : config_["tie_word_embeddings"];
  is_tied_ = resolved_ ? rule_of(kHead) == nullptr : stated.is_true() || !shapes.contains(kHead);
  is_tied_ = is_tied_ && (shapes.contains(embedding_) || (resolved_ && shapes.contains(kHead)));
}

Changes Merger::peft_changes(const Peft& peft, Shapes& shapes) {
  if (is_tied_) shapes[kHead] = shapes.at(embedding_);
  Changes changes = peft.changes({shapes, resolved_.has_value(), config_["model_type"].plain()}, alpha_);
  unquantized_ = changes.embeddings;
  if (!is_tied_) return changes;
  unquantized_.insert(kHead);
  const auto share = [&](Tensors& weights) {
    if (weights.contains(embedding_)) weights.emplace(kHead, weights.at(embedding_));
    if (weights.contains(kHead)) weights.emplace(embedding_, weights.at(kHead));
  };
  share(changes.saved);
  if (peft.config()["ensure_weight_tying"].is_true()) share(changes.trained);
  return changes;
}

// Returns the weights that the adapter holds in full, with their own factors merged, and updates the config.
Tensors Merger::replaced_weights(Changes& changes, const Shapes& shapes) {
  Tensors whole = std::move(changes.trained);
  whole.merge(changes.saved);
  const std::size_t ends = whole.count(embedding_) + whole.count(kHead);
  unties_ =
      is_tied_ && (changes.factors.contains(embedding_) || changes.factors.contains(kHead) || ends == 1 ||
                   (ends == 2 && !same_weight(whole.at(embedding_), whole.at(kHead), options_.resources)));
  if (unties_) {
    config_ = with_text_fields(config_.merged(Value::Map{{"tie_word_embeddings", false}}),
                               {{"tie_word_embeddings", false}});
    out_.notes.emplace_back("the adapter sets the head apart from the embedding, so they are no longer tied");
  }
  const bool resizes = ends == 2 && whole.at(kHead).rank() == 2 &&
                       whole.at(kHead).shape() == whole.at(embedding_).shape() &&
                       whole.at(kHead).shape() != shapes.at(kHead) && shapes.at(kHead).size() == 2 &&
                       whole.at(kHead).shape()[1] == shapes.at(kHead)[1];
  if (resizes) resize_vocabulary(whole.at(kHead).shape()[0]);
  for (auto& [name, tensor] : whole) {
    if (tensor.shape() != shapes.at(name) && !(resizes && (name == kHead || name == embedding_))) {
      throw mismatch("the adapter's {} is {}, but the model's is {}", printable(name),
                     format_shape(tensor.shape()), format_shape(shapes.at(name)));
    }
    const DType stored = maxtext_ ? usual_dtype_ : weight(name).dtype();
    const auto factors = changes.factors.extract(name);
    tensor = factors ? merged_hf(name, tensor, factors.mapped(), stored)
                     : cast(tensor, result_dtype(name, stored));
  }
  replaced_ = std::ssize(whole);
  return whole;
}

void Merger::resize_vocabulary(std::int64_t tokens) {
  config_ = with_text_fields(config_, {{"vocab_size", tokens}});
  out_.notes.push_back(
      fmt::format("the adapter has a vocabulary of {}, and so has the output", counted(tokens, "token")));
  if (!has_tokenizer(adapter_.checkpoint.files) && options_.model.tokenizer.empty())
    out_.warnings.emplace_back(
        "the adapter comes with no tokenizer for its new vocabulary: --tokenizer DIR supplies one");
}

// A weight must not be rounded before a constant is folded into it or out of it.
DType Merger::result_dtype(const std::string& name, DType stored) {
  const Mapping* rule = rule_of(name);
  const bool exports = maxtext_ && to_ == Target::kHuggingFace;
  const bool imports = !maxtext_ && to_ == Target::kMaxText;
  if (rule != nullptr && rule->folds() && (exports || (imports && dtype_))) return DType::kFloat32;
  result_dtypes_.insert(name_of(dtype_.value_or(stored)));
  return dtype_.value_or(stored);
}

// Folded weights are float32 even in a 16-bit model.
void Merger::choose_kernel_dtype(const FactorMap& factors) {
  for (const auto& [name, tensor] : weights_) {
    if (tensor.rank() > 1 && is_wide_float(tensor.dtype()) && (factors.empty() || factors.contains(name)))
      usual_dtype_ = std::min(usual_dtype_, tensor.dtype());
  }
  kernel_dtype_ = std::min(adapter_.kernel_dtype().value_or(usual_dtype_), DType::kFloat32);
  if (!is_wide_float(kernel_dtype_)) kernel_dtype_ = usual_dtype_;
}

Change Merger::change_of(const std::string& name, const Tensor& tensor, const Factors& factors,
                         DType stored) {
  ++adapted_;
  const Mapping* rule = rule_of(name);
  adapted_kinds_.insert(weight_kind(parse_path(rule != nullptr ? rule->maxtext[0] : name)));
  return {name,
          tensor,
          factors,
          result_dtype(name, stored),
          unquantized_.contains(name) ? std::nullopt : quantization_,
          kernel_dtype_,
          adapter_.library == nullptr};
}

Tensor Merger::merged_hf(const std::string& name, const Tensor& tensor, const Factors& factors,
                         DType stored) {
  return merged_matrix(change_of(name, tensor, factors, stored), rule_of(name));
}

// `weights` returns the base's weights before the merge, in the flat form.
void Merger::check_base(const std::function<Tree()>& weights) {
  const Value recorded = adapter_.settings["base"];
  if (!recorded["sums"].is_true()) return;
  BaseCheck check{adapted_kinds_, resolved_ ? unsettled_paths(resolved_->model) : std::set<std::string>(),
                  options_.dry_run};
  // Another converter may have rounded otherwise what MaxText folds into a weight.
  for (const Mapping& mapping : mappings_) {
    if (mapping.folds() && !maxtext_ && recorded["family"].is_null())
      check.skipped.insert(mapping.maxtext[0]);
  }
  check_sums(weights, check);
}

void Merger::check_sums(const std::function<Tree()>& weights, const BaseCheck& check) {
  const Value recorded = adapter_.settings["base"];
  // A placeholder base that was made from a config has no store and no values.
  if (!recorded["sums"].is_true() || !base_.location.store) return;
  Tree flat = weights();
  std::vector<std::string> kinds = differing_kinds(flat, recorded, check, options_.resources);
  if (const std::optional<LayerPlan> plan = plan_of(resolved_);
      !kinds.empty() && plan && !plan->borrowers.empty()) {
    // The sums of a scanned run include the copies that fill its stacks.
    add_borrowed(flat, *plan);
    kinds = differing_kinds(flat, recorded, check, options_.resources);
  }
  if (kinds.empty()) return;
  const Error error =
      mismatch("the adapter was trained on other weights than these, namely {}: they differ in {}",
               printable(recorded["path"].plain()), listed(kinds, 3));
  if (!options_.model.allow.base)
    throw advise(error, {}, "merge it into that base or, if this one is meant, add --allow base");
  out_.warnings.push_back(error.problem());
}

void Merger::leave_out_unplaced(std::vector<LeftOut> tensors) {
  for (const LeftOut& tensor : tensors) out_.unplaced.insert(tensor.name);
  append(out_.left_out, std::move(tensors));
}

void Merger::report() {
  if (adapted_ + replaced_ == 0) throw invalid("the adapter changes no weight of this model");
  const std::string quantize = adapter_.settings.quantize();
  const std::string form = quantization_      ? fmt::format("quantized from {} as {} and dequantized again",
                                                            name_of(kernel_dtype_), quantize)
                           : quantize.empty() ? "as it is (if QLoRA trained the adapter, pass --quantize)"
                                              : "as it is";
  if (result_dtypes_.empty()) result_dtypes_.insert(name_of(dtype_.value_or(usual_dtype_)));
  if (maxtext_ && to_ == Target::kHuggingFace && !dtype_) result_dtypes_ = {name_of(usual_dtype_)};
  std::string scale = fmt::format("rank {}, alpha {}", adapter_.rank(), alpha_);
  for (const char* key : {"use_rslora", "rank_pattern", "alpha_pattern"}) {
    if (adapter_.peft && adapter_.peft->config()[key].is_true()) scale += fmt::format(", {}", key);
  }
  out_.notes.push_back(fmt::format("merged {} ({}) into {}{} of the base {}, {}; the result is {}",
                                   adapter_.checkpoint.location.shown(), scale, counted(adapted_, "weight"),
                                   replaced_ > 0 ? fmt::format(", and replaced {},", replaced_) : "",
                                   base_.location.shown(), form, fmt::join(result_dtypes_, " and ")));
  if (adapter_.checkpoint.location.path == base_.location.path) return;
  append(out_.left_out, std::move(adapter_.left_out));
}

// Training often sets a chat template or an end token, and saves the tokenizer beside the adapter.
void Merger::take_trained_files() {
  if (adapter_.checkpoint.location.path == base_.location.path) return;
  ModelFiles trained = adapter_.checkpoint.files;
  trained.erase(kConfigFile);
  trained.unrelated.clear();
  const ModelFiles tokenizer = tokenizer_files(trained);
  const std::string& named = options_.model.tokenizer;
  const auto names_vocabulary = [&] { return has_tokenizer(with_named_tokenizer({}, named)); };
  const auto replaces_base = [](const std::string& name) {
    return is_of_tokenizer(name) || name == kGenerationConfigFile || name.ends_with("processor_config.json");
  };
  // If a rejected file of the adapter were skipped, the output would get the base's file, which may differ.
  for (const RejectedFile& file : trained.rejected) {
    if (!replaces_base(file.name) || (is_of_tokenizer(file.name) && probe(names_vocabulary))) continue;
    throw advise(invalid("{}", file.message), {},
                 "if the adapter was trained with the base's file, you may delete the adapter's instead");
  }
  if (!tokenizer.empty()) {
    // The adapter may have only a template, which goes with the vocabulary that --config names.
    if (resolved_ && !options_.model.config.empty())
      base_.files = overlaid(std::move(base_.files), tokenizer_files(resolved_->files));
    base_.provenance.merge(ConversionRecord{.has_trained_tokenizer = true}.write());
  }
  if (!tokenizer.empty() && named.empty()) {
    out_.notes.emplace_back(has_tokenizer(tokenizer)
                                ? "the tokenizer and its chat template, if any, are the adapter's"
                                : "the adapter's files replace those of the base's tokenizer");
  }
  // The base's licence stays, and so does whatever else says how to load the model.
  std::erase_if(trained, [&](const auto& file) {
    return base_.files.contains(file.first) && !replaces_base(file.first);
  });
  base_.files = overlaid(std::move(base_.files), std::move(trained));
  base_.provenance.erase("origin");
}

Merged merge_adapter(Checkpoint& base, Adapter adapter, const ConvertOptions& options) {
  return Merger(base, std::move(adapter), options).run();
}

Merged merge_named(Checkpoint& base, const ConvertOptions& options, const Checkpoint* opened) {
  const AdapterOptions& given = options.adapter;
  if (given.path.empty()) return merge_adapter(base, {base, given}, options);
  if (content_of(base) != Content::kNoAdapter) {
    throw advise(invalid("it holds LoRA factors, and an adapter is merged into a model that has none"), "",
                 "name the base model first, and the adapter with --adapter");
  }
  return naming("merging " + printable(given.path), [&] {
    const auto whole =
        std::make_shared<const Checkpoint>(opened != nullptr ? *opened : open_adapter(given.path));
    Checkpoint adapter = *whole;
    const std::vector<LeftOut> dropped = drop_tensors(adapter.tree, options.drop);
    Merged merged = merge_adapter(base, {adapter, given}, options);
    merged.adapter = whole;
    append(merged.left_out, dropped);
    merged.notes.insert(merged.notes.begin(), adapter.notes.begin(), adapter.notes.end());
    return merged;
  });
}

}  // namespace tensorferry::lora
