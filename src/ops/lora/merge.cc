#include "ops/lora/merge.h"

#include <fmt/format.h>

#include <cstring>

#include "core/error.h"
#include "core/text.h"
#include "format/model_files.h"
#include "kernel/float_bits.h"
#include "ops/lora/arrays.h"
#include "ops/lora/decoded.h"
#include "ops/lora/maxtext.h"
#include "ops/translate/exchange.h"
#include "recipe/config.h"
#include "view/gather.h"
#include "view/views.h"

namespace tensorferry::lora {
namespace {

constexpr const char* kLastNorm = "params/decoder/decoder_norm/scale";

// The sum by which a training run knows a weight of its base again, whatever its order and dtype.
std::string sum_of(const Tensor& weight) {
  const std::vector<std::byte> bytes = read_tensor(cast(weight, DType::kBfloat16));
  std::uint32_t sum = 0;
  for (std::size_t i = 0; i < bytes.size(); i += 2) {
    std::uint32_t value = 0;
    std::memcpy(&value, &bytes[i], 2);
    value *= 0x9E3779B1;
    sum += (value ^ value >> 15) * 0x85EBCA6B;
  }
  return fmt::format("{:08x}", sum);
}

// The layers of a stack share their dtype, so where a new one has another, all of them become float32.
void replace_weights(Tree& flat, const Tree& whole) {
  std::set<std::string> widened;
  for (const Leaf& leaf : whole) {
    const auto old = std::ranges::find(flat, leaf.path, &Leaf::path);
    if (old == flat.end()) {
      flat.push_back(leaf);
    } else if (std::exchange(old->tensor, leaf.tensor).dtype() != leaf.tensor.dtype()) {
      widened.insert(kind_of(leaf.path));
    }
  }
  for (Leaf& leaf : flat) {
    if (widened.contains(kind_of(leaf.path))) leaf.tensor = cast(leaf.tensor, DType::kFloat32);
  }
}

class Merger {
 public:
  Merger(Checkpoint& base, Adapter adapter, const ConvertOptions& options, Translation& out)
      : base_(base),
        adapter_(std::move(adapter)),
        options_(options),
        out_(out),
        dtype_(requested_dtype(options.dtype)),
        alpha_(adapter_.settings.required_alpha()),
        quantization_(adapter_.settings.quantization()),
        maxtext_(unwrap_weights(base.tree)) {}

  std::optional<std::string> run() && {
    adapter_.require_only_factors();
    for (Leaf& leaf : adapter_.factors) {
      if (leaf.tensor.rank() > 2) leaf.tensor = decoded_once(leaf.tensor, options_.resources.scratch);
    }
    find_model();
    maxtext_ ? merge_into_maxtext(*maxtext_) : merge_into_hf();
    report();
    return config_ == original_config_ ? std::nullopt : std::optional(config_.json(2) + "\n");
  }

 private:
  void find_model() {
    const ModelFiles& own = adapter_.checkpoint.files;
    if (!base_.files.contains(kConfigFile) && own.contains(kConfigFile) && options_.model.model.empty())
      base_.files[kConfigFile] = own.at(kConfigFile);
    const bool crosses = maxtext_.has_value() == adapter_.peft.has_value();
    resolved_ = crosses ? require_model(base_, options_.model) : model_if_known(base_, options_.model);
    if (resolved_) {
      config_ = resolved_->model.config();
    } else if (base_.files.contains(kConfigFile)) {
      config_ = parse_config(read_config(base_.files.at(kConfigFile)), kConfigFile);
    }
    original_config_ = config_;
  }

  // Takes up the choices with which a MaxText tree was made.
  void use_record(Model& model, const Provenance& provenance, Unwrapped weights) {
    Translation sifted;
    sift_maxtext(std::move(weights), Record::read(provenance), model, sifted);
    if (out_.to != Target::kHuggingFace || !maxtext_) append(out_.notes, model.said(model.recipe().notes));
  }

  void use_mappings(Model& model) {
    mappings_ = plain_mappings(model, true);
    for (const Mapping& mapping : mappings_) {
      for (const std::string& path : mapping.maxtext) rules_.emplace(path, &mapping);
      for (std::size_t part = 0; part < mapping.hf.size(); ++part) {
        for (std::int64_t i = 0; i < mapping.members(); ++i)
          rules_.emplace(mapping.hf_name(part, i), &mapping);
      }
    }
  }

  [[nodiscard]] const Mapping* rule_of(const std::string& name) const {
    return rules_.contains(name) ? rules_.at(name) : nullptr;
  }

  void merge_into_hf() {
    const Value packing = resolved_ ? resolved_->quantization : quantization_of(config_);
    Translation widened{.tree = std::move(base_.tree)};
    widen_weights(packing, widened);
    base_.tree = std::move(widened.tree);
    append(out_.notes, std::move(widened.notes));
    append(out_.left_out, std::move(widened.left_out));
    if (!packing.is_null()) config_ = without_quantization(config_);

    std::map<std::string, std::size_t> leaves;
    Shapes shapes;
    for (std::size_t i = 0; i < base_.tree.size(); ++i) {
      const Leaf& leaf = base_.tree[i];
      const std::string name = plain_name(join(leaf.path));
      if (!leaf.tensor) continue;
      if (!leaves.emplace(name, i).second)
        throw invalid("{} and {} differ only in their prefix", printable(leaf.path),
                      printable(base_.tree[leaves.at(name)].path));
      shapes[name] = leaf.tensor.shape();
      weights_[name] = leaf.tensor;
    }
    if (resolved_) {
      Model& model = resolved_->model;
      if (!adapter_.peft) use_record(model, adapter_.checkpoint.provenance, {});
      model.scope().set("multimodal", true);
      model.look_at(base_.tree);
      model.detect_choices();
      use_mappings(model);
      if (const Mapping* norm = rule_of(kLastNorm); norm != nullptr && weights_.contains(norm->hf_name(0, 0)))
        check_base(to_maxtext({norm, 1}, weights_, std::nullopt).tree[0].tensor);
    }
    find_embedding(shapes);
    // A tied model's files may hold either name, or both.
    if (is_tied_ && !weights_.contains(embedding_)) weights_[embedding_] = weights_.at(kHead);
    if (is_tied_) weights_[kHead] = weights_.at(embedding_);
    shapes.merge(shapes_of(mappings_));
    Changes changes = adapter_.peft ? peft_changes(*adapter_.peft, shapes) : Changes();
    if (resolved_) respell(resolved_->model, changes.factors);
    choose_kernel_dtype(changes.factors);

    Tensors changed = whole_weights(changes, shapes);
    for (const auto& [name, factors] : changes.factors)
      changed[name] = merged_hf(name, weight(name), factors, weight(name).dtype());
    const bool is_nested = !leaves.contains(embedding_) ||
                           join(base_.tree[leaves.at(embedding_)].path).starts_with("language_model.");
    for (const std::string& name : {embedding_, std::string(kHead)}) {
      if (unties_) changed.emplace(name, weights_.at(name));
      if (!changed.contains(name) || leaves.contains(name)) continue;
      if (!unties_ && name == kHead) continue;
      leaves[name] = base_.tree.size();
      const std::string usual = name == kHead ? name : "model." + name;
      base_.tree.push_back(
          {{{resolved_ ? resolved_->model.respelled(usual) : (is_nested ? "language_model." : "") + usual}}});
    }
    for (const auto& [name, tensor] : changed) {
      if (leaves.contains(name)) base_.tree[leaves.at(name)].tensor = tensor;
    }
  }

  [[nodiscard]] const Tensor& weight(const std::string& name) const {
    if (weights_.contains(name)) return weights_.at(name);
    throw advise({Error::Kind::kMismatch,
                  fmt::format("the model has no {}, which the adapter changes", printable(name))},
                 "the adapter was trained on another model, or the checkpoint holds its weights quantised.");
  }

  // Factors under other names than the base's go by way of MaxText's.
  void respell(Model& model, FactorMap& factors) {
    FactorMap strays;
    for (auto entry = factors.begin(); entry != factors.end();) {
      const auto here = entry++;
      if (!weights_.contains(here->first)) strays.insert(factors.extract(here));
    }
    FactorMap flat = adapter_.peft ? map_all(mappings_, Naming::kHuggingFace, strays)
                                   : adapter_.flat_factors(model.plan(), alpha_);
    if (flat.empty()) return;
    require_kernels(flat, mappings_);
    const std::vector<Mapping> own = plain_mappings(model, false);
    const Shapes expected = shapes_of(own);
    for (auto& [name, pair] : map_all(own, Naming::kMaxText, flat)) {
      if (weight(name).shape() != expected.at(name)) {
        throw Error(Error::Kind::kMismatch,
                    fmt::format("{} is {}, but its config makes it {}", printable(name),
                                format_shape(weight(name).shape()), format_shape(expected.at(name))));
      }
      if (!factors.emplace(name, std::move(pair)).second)
        throw invalid("the adapter changes {} twice", printable(name));
    }
  }

  void find_embedding(const Shapes& shapes) {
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

  Changes peft_changes(const Peft& peft, Shapes& shapes) {
    if (is_tied_) shapes[kHead] = shapes.at(embedding_);
    Changes changes = peft.changes(shapes, alpha_, resolved_.has_value());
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

  // The weights that the adapter holds whole, with their own factors merged. It settles the config.
  Tensors whole_weights(Changes& changes, const Shapes& shapes) {
    Tensors whole = std::move(changes.trained);
    whole.merge(changes.saved);
    const std::size_t ends = whole.count(embedding_) + whole.count(kHead);
    unties_ = is_tied_ && (changes.factors.contains(embedding_) || changes.factors.contains(kHead) ||
                           ends == 1 || (ends == 2 && !same_values(whole.at(embedding_), whole.at(kHead))));
    if (unties_) {
      config_ = with_text_fields(config_.merged(Value::Map{{"tie_word_embeddings", false}}),
                                 {{"tie_word_embeddings", false}});
      out_.notes.emplace_back(
          "the adapter sets the head apart from the embedding, so they are no longer tied");
    }
    const bool resizes =
        ends == 2 && whole.at(kHead).rank() == 2 && whole.at(kHead).shape() == whole.at(embedding_).shape() &&
        whole.at(kHead).shape() != shapes.at(kHead) && whole.at(kHead).shape()[1] == shapes.at(kHead).back();
    if (resizes) resize_vocabulary(whole.at(kHead).shape()[0]);
    for (auto& [name, tensor] : whole) {
      if (tensor.shape() != shapes.at(name) && !(resizes && (name == kHead || name == embedding_))) {
        throw Error(Error::Kind::kMismatch,
                    fmt::format("the adapter's {} is {}, but the model's is {}", printable(name),
                                format_shape(tensor.shape()), format_shape(shapes.at(name))));
      }
      const DType stored = maxtext_ ? usual_dtype_ : weight(name).dtype();
      const auto factors = changes.factors.extract(name);
      tensor = factors ? merged_hf(name, tensor, factors.mapped(), stored)
                       : cast(tensor, result_dtype(name, stored));
    }
    replaced_ = std::ssize(whole);
    return whole;
  }

  void resize_vocabulary(std::int64_t tokens) {
    config_ = with_text_fields(config_, {{"vocab_size", tokens}});
    out_.notes.push_back(
        fmt::format("the adapter has a vocabulary of {}, and so has the output", counted(tokens, "token")));
    bool has_tokenizer = false;
    for (const auto& [name, file] : adapter_.checkpoint.files) {
      if (name != kConfigFile) base_.files[name] = file;
      has_tokenizer = has_tokenizer || name.starts_with("tokenizer");
    }
    if (!has_tokenizer)
      out_.warnings.emplace_back("the adapter comes with no tokenizer for its new vocabulary");
  }

  // A constant that is still to be folded in or out must not follow a rounding.
  DType result_dtype(const std::string& name, DType stored) {
    const Mapping* rule = rule_of(name);
    const bool exports = maxtext_ && out_.to == Target::kHuggingFace;
    const bool imports = !maxtext_ && out_.to == Target::kMaxText;
    if (rule != nullptr && rule->folds() && (exports || (imports && dtype_))) return DType::kFloat32;
    result_dtypes_.insert(name_of(dtype_.value_or(stored)));
    return dtype_.value_or(stored);
  }

  // Folded weights are float32 in a model of 16 bits too.
  void choose_kernel_dtype(const FactorMap& factors) {
    for (const auto& [name, tensor] : weights_) {
      if (tensor.rank() > 1 && is_wide_float(tensor.dtype()) && (factors.empty() || factors.contains(name)))
        usual_dtype_ = std::min(usual_dtype_, tensor.dtype());
    }
    kernel_dtype_ = std::min(adapter_.kernel_dtype().value_or(usual_dtype_), DType::kFloat32);
    if (!is_wide_float(kernel_dtype_)) kernel_dtype_ = usual_dtype_;
  }

  Change change_of(const std::string& name, const Tensor& tensor, const Factors& factors, DType stored) {
    ++adapted_;
    return {name,
            tensor,
            factors,
            result_dtype(name, stored),
            unquantized_.contains(name) ? std::nullopt : quantization_,
            kernel_dtype_};
  }

  Tensor merged_hf(const std::string& name, const Tensor& tensor, const Factors& factors, DType stored) {
    return merged_matrix(change_of(name, tensor, factors, stored), rule_of(name));
  }

  void merge_into_maxtext(Unwrapped& stored) {
    std::erase_if(stored.weights, is_factor);
    append(out_.left_out, std::exchange(stored.left_out, {}));
    std::optional<LayerPlan> plan;
    if (resolved_) {
      Model& model = resolved_->model;
      const auto is_tower = [](const Leaf& leaf) { return leaf.path[1].text == "vision_encoder"; };
      if (std::ranges::any_of(stored.weights, is_tower))
        model.scope().set("multimodal", model.scope().variable("has_tower", ""));
      use_record(model, base_.provenance, stored);
      use_mappings(model);
      require_same_order(model);
      plan = model.plan();
    }
    FlatTree flat = flatten_layers(stored.weights, plan);
    if (!plan) plan = flat.plan;
    for (const Leaf& leaf : flat.tree) weights_[join(leaf.path)] = leaf.tensor;
    if (weights_.contains(kLastNorm)) check_base(weights_.at(kLastNorm));
    choose_kernel_dtype({});

    Tree whole;
    const FactorMap factors = adapter_.peft && resolved_
                                  ? peft_in_maxtext(*adapter_.peft, resolved_->model, whole)
                                  : adapter_.flat_factors(plan, alpha_);
    std::map<const Source*, Tensor> arrays = merged_maxtext(factors);
    for (Leaf& leaf : stored.weights) {
      if (const auto found = arrays.find(&source_of(leaf.tensor)); found != arrays.end())
        leaf.tensor = found->second;
    }
    if (!whole.empty() && plan) {
      Tree tree = flatten_layers(std::move(stored.weights), plan).tree;
      replace_weights(tree, whole);
      stored.weights = place_layers(std::move(tree), *plan, flat.layout.value_or(Layout::kUnscanned));
    }
    base_.tree = wrap_weights(std::move(stored.weights));
  }

  void require_same_order(Model& model) const {
    const Record record = Record::read(adapter_.checkpoint.provenance);
    const std::map<std::string, std::string> choices = model.choices();
    if (adapter_.peft || !record.choices.contains("rotary") || !choices.contains("rotary")) return;
    if (record.choices.at("rotary") == choices.at("rotary")) return;
    throw advise(
        {Error::Kind::kMismatch, fmt::format("the adapter has the rotary ordering `{}`, and the model `{}`",
                                             printable(record.choices.at("rotary")), choices.at("rotary"))},
        "", "merge the PEFT adapter that it was made from");
  }

  // Returns the factors by flat path, and leaves in `whole` the flat weights that are new.
  FactorMap peft_in_maxtext(Peft& peft, Model& model, Tree& whole) {
    append(out_.left_out, model.leave_out(peft.tensors(), Naming::kHuggingFace));
    Shapes shapes = shapes_of(mappings_);
    find_embedding(shapes);
    Changes changes = peft_changes(peft, shapes);
    Tensors replaced = whole_weights(changes, shapes);
    for (const std::string& name : unquantized_) {
      if (const Mapping* rule = rule_of(name)) unquantized_.insert(rule->maxtext[0]);
    }
    if (unties_ && !replaced.contains(kHead)) replaced[kHead] = tied_head(changes.factors);
    if (is_tied_ && !unties_) replaced.erase(kHead);

    Model changed = model;
    changed.scope().set("tied", is_tied_ && !unties_);
    if (replaced.contains(embedding_)) changed.scope().set("vocab", replaced.at(embedding_).shape()[0]);
    for (const Mapping& mapping : plain_mappings(changed, true)) {
      const Tree parts = expected_hf({&mapping, 1}, DType::kFloat32);
      const auto is_replaced = [&](const Leaf& part) { return replaced.contains(part.path[0].text); };
      if (std::ranges::none_of(parts, is_replaced)) continue;
      if (const auto kept = std::ranges::find_if_not(parts, is_replaced); kept != parts.end()) {
        throw advise(invalid("the adapter replaces a part of {}, but not {}", mapping.maxtext[0],
                             printable(kept->path)),
                     "", "merge it into the Hugging Face model");
      }
      append(whole, to_maxtext({&mapping, 1}, replaced, std::nullopt).tree);
    }
    return map_all(mappings_, Naming::kHuggingFace, changes.factors);
  }

  // MaxText's embedding as Hugging Face's head, with the head's factors if it has any.
  Tensor tied_head(FactorMap& factors) {
    const Mapping& rule = *rule_of(embedding_);
    Tensor table = weight(rule.maxtext[0]);
    if (auto own = factors.extract(kHead)) {
      FactorMap as_embedding{{embedding_, own.mapped()}};
      table = merged_maxtext(map_all({&rule, 1}, Naming::kHuggingFace, as_embedding)).begin()->second;
    }
    return to_hf({&rule, 1}, {{rule.maxtext[0], table}}, dtype_.value_or(usual_dtype_), {}).tree[0].tensor;
  }

  std::map<const Source*, Tensor> merged_maxtext(const FactorMap& factors) {
    std::vector<Change> changes;
    changes.reserve(factors.size());
    for (const auto& [name, pair] : factors)
      changes.push_back(change_of(name, weight(name), pair, weight(name).dtype()));
    return merged_kernels(changes);
  }

  // One small weight tells most models apart, even those of one family.
  void check_base(const Tensor& last_norm) {
    const Value recorded = adapter_.settings["base"]["sums"]["decoder_norm/scale"];
    if (recorded.is_null() || last_norm.bytes() > kMiB || recorded == Value(sum_of(last_norm))) return;
    out_.warnings.push_back(fmt::format("the adapter was trained on other weights than these, namely {}",
                                        printable(adapter_.settings["base"]["path"].plain())));
  }

  void report() {
    if (adapted_ + replaced_ == 0) throw invalid("the adapter changes no weight of this model");
    const std::string quantize = adapter_.settings.quantize();
    const std::string form = quantization_      ? fmt::format("quantised from {} as {} and widened again",
                                                              name_of(kernel_dtype_), quantize)
                             : quantize.empty() ? "as it is (if QLoRA trained the adapter, pass --quantize)"
                                                : "as it is";
    if (result_dtypes_.empty()) result_dtypes_.insert(name_of(dtype_.value_or(usual_dtype_)));
    if (maxtext_ && out_.to == Target::kHuggingFace && !dtype_) result_dtypes_ = {name_of(usual_dtype_)};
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
    note_files_left();
  }

  // Training often sets a chat template or an end token, and saves the tokenizer beside the adapter.
  void note_files_left() {
    std::vector<std::string> names;
    for (const auto& [name, file] : adapter_.checkpoint.files) {
      const bool is_taken = base_.files.contains(name) && base_.files.at(name).path == file.path;
      if (name != kConfigFile && !is_taken) names.push_back(name);
    }
    if (names.empty()) return;
    out_.notes.push_back(
        fmt::format("the output has the base's tokenizer and other files. If training changed them, copy in "
                    "the adapter's: {}",
                    listed(names)));
  }

  Checkpoint& base_;
  Adapter adapter_;
  const ConvertOptions& options_;
  Translation& out_;
  std::optional<DType> dtype_;
  double alpha_;
  std::optional<Quantization> quantization_;
  std::optional<Unwrapped> maxtext_;

  std::optional<Resolved> resolved_;
  Value config_, original_config_;
  std::vector<Mapping> mappings_;
  std::unordered_map<std::string, const Mapping*> rules_;  // by plain name and by flat path
  Tensors weights_;                                        // by the one or the other
  std::string embedding_ = kEmbedding;
  std::set<std::string> unquantized_;
  bool is_tied_ = false;
  bool unties_ = false;
  DType usual_dtype_ = DType::kFloat32;
  DType kernel_dtype_ = DType::kFloat32;

  std::int64_t adapted_ = 0;
  std::int64_t replaced_ = 0;
  std::set<std::string_view> result_dtypes_;
};

}  // namespace

std::optional<std::string> merge_adapter(Checkpoint& base, Adapter adapter, const ConvertOptions& options,
                                         Translation& out) {
  return Merger(base, std::move(adapter), options, out).run();
}

}  // namespace tensorferry::lora
