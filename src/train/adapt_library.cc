#include "train/adapt_library.h"

#include <algorithm>

#include "format/hf/quantized.h"
#include "lora/convert.h"

namespace tensorferry {
namespace {

// The two forms of one library need no config.
LibraryFit in_other_form(LibraryTree stored, const Tree& found, const Tree& target, const LibraryTree& form) {
  LibraryFit fit;
  std::vector<bool> is_of_model(found.size());
  for (const LibraryTree::Slot& slot : stored.slots) is_of_model[slot.leaf] = true;
  if (!stored.factors.empty() && !form.factors.empty() && stored.has_own_factors != form.has_own_factors) {
    throw advise(mismatch("one of it and the target has the LoRA factors of qwix and the other those of {}, "
                          "which are scaled otherwise",
                          form.library->title),
                 {}, "export the adapter with `tensorferry convert --to peft`, and restore that");
  }
  append(stored.weights, std::move(stored.factors));
  if (!form.has_tower()) fit.left_out = leave_out_tower(stored.weights, *form.library);
  fit.tree = in_form_of(stored.weights, target, form);
  for (std::size_t i = 0; i < found.size(); ++i) {
    if (!is_of_model[i]) fit.tree.push_back(found[i]);
  }
  return fit;
}

Converted model_for(Checkpoint checkpoint, const Tree& target, const LibraryTree& form,
                    const AdaptOptions& options) {
  ResolvedModel resolved = require_model(checkpoint, options.model);
  // The target's model is the caller's, and no config is written.
  resolved.allow.inexact = true;
  const bool is_maxtext = holds_maxtext_model(checkpoint.tree);
  const auto weights = load_weights(std::move(checkpoint), std::move(resolved),
                                    {.multimodal = form.has_tower(),
                                     .dtype = precision_of(target),
                                     .edits_config = is_maxtext,
                                     .is_export = is_maxtext,
                                     .measures = true,
                                     .resources = options.resources});
  return export_library(*weights, *form.library, std::nullopt, options.resources, form.weights);
}

// Safetensors files may have the target's own names, with a config beside them or not.
bool has_known_names(const Checkpoint& checkpoint, const Tree& found, const Tree& target,
                     const AdaptOptions& options) {
  if (library_of(found) != nullptr) return true;
  const bool names_model = !options.model.config.empty() || !options.model.model.empty();
  const bool is_known = checkpoint.format == Checkpoint::Format::kHuggingFace || lora::is_peft(checkpoint) ||
                        holds_maxtext_model(found) ||
                        (checkpoint.format == Checkpoint::Format::kSafetensors && names_model);
  const Match pairs = match_state(found, target);
  const auto is_array = [&](const Match::Pair& pair) {
    return target[pair.expected].tensor && target[pair.expected].tensor.rank() > 0;
  };
  return is_known && std::ranges::none_of(pairs.matched, is_array);
}

}  // namespace

std::optional<LibraryFit> fit_to_library(const Checkpoint& checkpoint, const Tree& found, const Tree& target,
                                         const AdaptOptions& options) {
  const std::optional<LibraryTree> form = probe([&] { return unwrap_library(target); });
  if (!form || !has_known_names(checkpoint, found, target, options)) return std::nullopt;
  const Library& library = *form->library;
  const lora::Content content = lora::content_of(checkpoint);
  LibraryFit fit;
  if (library_of(found) == &library) {
    std::optional<LibraryTree> stored = probe([&] { return unwrap_library(found); });
    // A target that asks for a state's reference model must not get the one that is trained.
    if (!stored || (stored->root != form->root && !(stored->has_usual_root && form->has_usual_root)))
      return std::nullopt;
    fit = in_other_form(std::move(*stored), found, target, *form);
  } else {
    const bool is_adapter = content == lora::Content::kPeft || content == lora::Content::kFactors;
    Converted converted =
        is_adapter ? lora::adapter_for_library({checkpoint, {}}, library, form->has_own_factors,
                                               {.model = options.model, .resources = options.resources})
                   : model_for(checkpoint, target, *form, options);
    fit.notes.push_back(
        fmt::format("its names are mapped to those of {} by the recipe {}", library.title, converted.family));
    fit.add(converted);
    fit.tree = in_form_of(converted.tree, target, *form);
    fit.is_converted = true;
  }
  // A run's own step that lacks the target's adapter is another run's, but a published model never has one.
  const bool is_base = fit.is_converted || !ConversionRecord::read(checkpoint.provenance).family.empty() ||
                       options.leniency.weights_only || match_state(found, target).matched.empty();
  for (const LibraryTree::Slot& slot : form->slots) {
    if (slot.is_factor && is_base && content == lora::Content::kNoAdapter)
      fit.new_factors.insert(target[slot.leaf].path);
  }
  return fit;
}

}  // namespace tensorferry
