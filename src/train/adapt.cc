#include "train/adapt.h"

#include <algorithm>

#include "core/error.h"
#include "core/names.h"
#include "core/text.h"
#include "engine/run.h"
#include "format/any/open.h"
#include "format/hf/quantized.h"
#include "lora/convert.h"
#include "match/fold.h"
#include "maxtext/paths.h"
#include "maxtext/predictions.h"
#include "train/adapt_library.h"
#include "view/views.h"

namespace tensorferry {
namespace {

bool is_integer(DType dtype) { return dtype > DType::kBool && dtype <= DType::kUint64; }

std::vector<std::string> notes_from(const NamesByNote& listed_names) {
  return mapped(listed_names, [](const auto& entry) {
    const std::vector<std::string>& names = entry.second;
    const auto folded = mapped(fold_names(names, std::vector<std::string>(names.size())), &Fold::name);
    return fmt::format("{} ({}): {}", entry.first, names.size(), listed(folded, 40));
  });
}

// Levanter stores a named array, which JAX flattens to one leaf below it, under the path of the whole.
void adopt_boxes(Tree& found, const Tree& target) {
  std::map<Path, const Path*> boxes;
  for (const Leaf& leaf : target) {
    if (leaf.path.empty() || !is_among(leaf.path.back().text, {"array", "0"})) continue;
    boxes.emplace(Path(leaf.path.begin(), leaf.path.end() - 1), &leaf.path);
  }
  for (Leaf& leaf : found) {
    if (const auto box = boxes.find(leaf.path); box != boxes.end()) leaf.path = *box->second;
  }
}

class Fitting {
 public:
  Fitting(const Checkpoint& checkpoint, const Tree& target, const AdaptOptions& options)
      : checkpoint_(checkpoint), target_(target), options_(options), leniency_(options.leniency) {}

  Adapted run() && {
    found_.reserve(checkpoint_.tree.size());
    std::ranges::copy_if(checkpoint_.tree, std::back_inserter(found_),
                         [](const Leaf& leaf) { return leaf.kind <= Leaf::Kind::kString; });
    if (checkpoint_.format != Checkpoint::Format::kOrbax) adopt_keys(found_, target_);
    if (checkpoint_.has_bare_arrays) adopt_boxes(found_, target_);
    require_named_ordering();
    if (!match(found_, target_).ok() && !adapt_to_library()) {
      if (needs_import()) import_weights();
      skip_predictions();
      rearrange_layers();
    }
    const Partners partners = reconcile(found_, target_, leniency_, listed_);
    out_.leaves.reserve(target_.size());
    for (std::size_t i = 0; i < target_.size(); ++i) {
      const std::optional<std::size_t> partner = partners[i];
      out_.leaves.push_back(partner ? retyped(std::move(found_[*partner]), target_[i])
                                    : Leaf{target_[i].path, {}, Leaf::Kind::kNone});
    }
    append(out_.warnings, survey(tensors_of(out_.leaves)));
    append(out_.notes, notes_from(listed_.routine));
    append(out_.warnings, notes_from(listed_.notable));
    return std::move(out_);
  }

 private:
  // The tensors would fit a model of the other ordering, and give wrong logits there.
  void require_named_ordering() const {
    const ConversionRecord record = ConversionRecord::read(checkpoint_.provenance);
    if (options_.model.model.empty() || record.choices.empty() ||
        checkpoint_.format != Checkpoint::Format::kOrbax)
      return;
    auto named = probe([&] { return model_if_known(checkpoint_, options_.model); });
    // The name tells the ordering even if the config or the recipe cannot be read.
    const auto by_name = [&] {
      return std::optional(require_model(checkpoint_, {.model = options_.model.model}, Prefer::kNamed));
    };
    if (!named) named = probe(by_name);
    for (const auto& [choice, form] : named ? named->model.hidden_choices() : Forms()) {
      if (!record.choices.contains(choice) || record.choices.at(choice) == form) continue;
      throw advise(
          mismatch("it records the {} ordering `{}`, and the model {} has `{}`", printable(choice),
                   printable(record.choices.at(choice)), printable(options_.model.model), printable(form)),
          {},
          "run it as the model that it was converted for, or load the Hugging Face model, which is reordered "
          "as it is read");
    }
  }

  // Returns false if the target is no library's model, or the checkpoint's names are not known.
  bool adapt_to_library() {
    std::optional<LibraryFit> fit = fit_to_library(checkpoint_, found_, target_, options_);
    if (!fit) return false;
    found_ = std::move(fit->tree);
    leniency_.new_factors = std::move(fit->new_factors);
    take_findings(*fit, fit->is_converted);
    return true;
  }

  void take_findings(const Findings& findings, bool is_converted) {
    leniency_.weights_only = leniency_.weights_only || (is_converted && !has_optimizer(target_));
    append(out_.notes, findings.notes);
    append(out_.warnings, findings.warnings);
    for (const LeftOut& leaf : findings.left_out)
      listed_.routine["left out, " + leaf.reason].push_back(leaf.name);
  }

  [[nodiscard]] bool needs_import() const {
    const bool names_model = !options_.model.config.empty() || !options_.model.model.empty();
    const bool is_model = checkpoint_.format == Checkpoint::Format::kHuggingFace ||
                          (checkpoint_.format == Checkpoint::Format::kSafetensors && names_model);
    if (library_of(found_) != nullptr && holds_maxtext_model(target_)) return true;
    return is_model && match_state(found_, target_).missing.size() == target_.size();
  }

  void import_weights() {
    const auto weights = load_weights(
        checkpoint_, require_model(checkpoint_, options_.model),
        {.multimodal = std::ranges::any_of(target_, is_in_tower), .dtype = precision_of(target_)});
    Converted converted = export_maxtext(*weights, Layout::kUnscanned, std::nullopt, options_.resources);
    found_ = std::move(converted.tree);
    std::erase_if(found_, [](const Leaf& leaf) { return leaf.path == Path{{"step"}}; });
    out_.notes.push_back(fmt::format("{}'s names are mapped to MaxText's by the recipe {}",
                                     weights->library != nullptr ? weights->library->title : "Hugging Face",
                                     converted.family));
    take_findings(converted, true);
  }

  // A run takes only the prediction layers that it asks for, unless it goes on with a run that trained them.
  void skip_predictions() {
    const bool resumes = !leniency_.weights_only && has_optimizer(found_) && has_optimizer(target_);
    if (!resumes) take_findings({.left_out = leave_out_predictions(found_, target_)}, false);
  }

  // Converts the layers to the target's layout. The trees are first compared layer by layer, so that an extra
  // layer is reported as such and not as a wrong shape.
  void rearrange_layers() {
    const std::optional<LayerPlan> known = plan_of(model_if_known(checkpoint_, options_.model));
    // Not every `decoder` is MaxText's. The matcher then says what does not fit.
    FlatTree theirs = probe([&] { return flatten_layers(found_, known); });
    const FlatTree ours = probe([&] { return flatten_layers(target_, known); });
    if (!theirs.layout || !ours.layout) return;
    Ledger listed_later;
    const Partners partners = reconcile(theirs.tree, ours.tree, leniency_, listed_later);
    append(out_.notes, std::move(theirs.notes));
    if (theirs.layout != ours.layout) {
      out_.notes.push_back(fmt::format("its layers are {}, and are restored {}", name_of(*theirs.layout),
                                       name_of(*ours.layout)));
    }
    Tree paired;
    std::vector<bool> is_paired(theirs.tree.size());
    for (std::size_t i = 0; i < partners.size(); ++i) {
      const std::optional<std::size_t> partner = partners[i];
      if (!partner) continue;
      is_paired[*partner] = true;
      paired.emplace_back(theirs.tree[*partner]).path = ours.tree[i].path;
    }
    found_ = place_layers(std::move(paired), ours.as_found, *ours.layout);
    for (std::size_t i = 0; i < is_paired.size(); ++i) {
      if (!is_paired[i]) found_.push_back(theirs.tree[i]);
    }
  }

  Leaf retyped(Leaf leaf, const Leaf& wanted) {
    const auto conflict = [&](const std::string& has, const std::string& wants) {
      return mismatch("{} is {} in the checkpoint, and {} in the target", printable(wanted.path), has, wants);
    };
    if (leaf.kind == Leaf::Kind::kRandomKey && wanted.kind == leaf.kind && leaf.text != wanted.text)
      throw conflict("a key of " + printable(leaf.text), "one of " + printable(wanted.text));
    if (leaf.path != wanted.path && unboxed(leaf.path) != unboxed(wanted.path) && !respelled_) {
      out_.notes.push_back(fmt::format("paths are spelled otherwise in the checkpoint: {} is restored as {}",
                                       printable(leaf.path), printable(wanted.path)));
      respelled_ = true;
    }
    leaf.path = wanted.path;
    if (!leaf.tensor || leaf.tensor.dtype() == wanted.tensor.dtype()) return leaf;
    const DType from = leaf.tensor.dtype();
    const DType to = wanted.tensor.dtype();
    const bool is_float = is_wide_float(from) && is_wide_float(to);
    if (!is_float && !(is_integer(from) && is_integer(to)) && leaf.tensor.rank() > 0)
      throw conflict(format_type(from, leaf.tensor.shape()), format_type(to, leaf.tensor.shape()));
    if (is_float && to != DType::kFloat64) leaf.tensor = cast(leaf.tensor, to);
    // JAX may narrow 64 bits without having been asked to. A Python number has no fixed dtype, and a counter
    // either keeps its value or is refused.
    const bool is_counter = is_integer(from) && is_integer(to) && leaf.tensor.rank() == 0;
    if (leaf.kind != Leaf::Kind::kScalar && wanted.kind != Leaf::Kind::kScalar && !is_counter)
      (size_of(from) > 4 ? listed_.notable
                         : listed_.routine)[fmt::format("cast from {} to {}", name_of(from), name_of(to))]
          .push_back(join(leaf.path));
    return leaf;
  }

  const Checkpoint& checkpoint_;
  const Tree& target_;
  const AdaptOptions& options_;
  Leniency leniency_;
  bool respelled_ = false;
  Tree found_;
  Ledger listed_;
  Adapted out_;
};

}  // namespace

Adapted adapt(const Checkpoint& checkpoint, const Tree& target, const AdaptOptions& options) {
  return trying_to("restore", checkpoint.location,
                   [&] { return Fitting(checkpoint, target, options).run(); });
}

Checkpoint with_factors_for(Checkpoint checkpoint, const Tree& target, const std::string& base, Layout layout,
                            ModelOptions model) {
  if (!lora::is_peft(checkpoint)) return checkpoint;
  const std::optional<LibraryTree> form = probe([&] { return unwrap_library(target); });
  if (model.config.empty() && !base.empty() && open_checkpoint(base).files.contains(kConfigFile))
    model.config = base;
  Converted factors = trying_to("restore", checkpoint.location, [&] {
    if (form)
      return lora::adapter_for_library({checkpoint, {}}, *form->library, form->has_own_factors,
                                       {.model = model});
    return lora::import_adapter({checkpoint, {}}, {.layout = layout, .model = model});
  });
  checkpoint.format = Checkpoint::Format::kOrbax;
  checkpoint.tree = form ? in_form_of(factors.tree, target, *form) : std::move(factors.tree);
  checkpoint.files.clear();
  checkpoint.provenance.clear();
  checkpoint.step_content.metadata = fmt::format(R"({{"lora":{}}})", factors.provenance.at(lora::kRecord));
  append(checkpoint.notes, std::move(factors.notes));
  append(checkpoint.notes, std::move(factors.warnings));
  for (const LeftOut& leaf : factors.left_out)
    checkpoint.notes.push_back(fmt::format("{} is left out: {}", printable(leaf.name), leaf.reason));
  return checkpoint;
}

}  // namespace tensorferry
