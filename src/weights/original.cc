#include "weights/original.h"

#include <fmt/format.h>

#include "core/text.h"
#include "format/any/open.h"
#include "format/hf/quantized.h"
#include "maxtext/paths.h"
#include "maxtext/wrapping.h"
#include "store/extent.h"
#include "weights/copies.h"
#include "weights/model_class.h"
#include "weights/original_checks.h"
#include "weights/prediction_count.h"

namespace tensorferry {
namespace {

// Returns the weights outside the text model that the recipe would not export, even with --multimodal.
std::vector<std::string> stranded_weights(Tree own, BoundRecipe model, bool holds_tower) {
  std::erase_if(own, [](const Leaf& leaf) { return !leaf.tensor || leaf.tensor.rank() == 0; });
  model.set_multimodal(holds_tower && model.has_tower());
  model.bind_tensors(own);
  std::vector<std::string> names;
  for (const LeftOut& leaf : model.leave_out(own, Naming::kMaxText)) {
    if (leaf.name.starts_with("params/") && !leaf.name.starts_with("params/decoder/"))
      names.push_back(leaf.name);
  }
  return names;
}

// A 16-bit model may have a few float32 weights, such as a delta net's decay rates. A run stores them like
// all others, so only the original shows which they are.
void keep_float32(const ModelWeights& theirs, const ModelWeights& weights, Converted& out) {
  if (size_of(stated_dtype(theirs.model.config()).value_or(DType::kFloat32)) != 2) return;
  const Tensors& published = theirs.model.tensors();
  const auto is_float32 = [&](const Mapping& mapping) {
    const auto found = published.find(mapping.hf_name(0, 0));
    return found != published.end() && found->second.dtype() == DType::kFloat32 &&
           (found->second.rank() == 1 || is_known("float32_weights", found->first));
  };
  std::vector<Mapping> mappings;
  std::ranges::copy_if(weights.mappings, std::back_inserter(mappings), is_float32);
  if (4 * mappings.size() > weights.mappings.size()) {
    // So many mean that the config's dtype is untrue, or that a trainer kept every norm in float32. Neither
    // is how the model was published.
    if (precision_of(theirs.found.tree) == DType::kFloat32) return;
    std::erase_if(mappings,
                  [](const Mapping& mapping) { return !is_known("float32_weights", mapping.hf_name(0, 0)); });
  }
  for (Leaf& wide : to_hf(mappings, weights.model.tensors(), DType::kFloat32, {}).tree) {
    const auto leaf = std::ranges::find(out.tree, wide.path, &Leaf::path);
    if (leaf != out.tree.end()) leaf->tensor = std::move(wide.tensor);
  }
}

// Returns whether `source` holds the towers that its config describes. Throws Error if it holds only some of
// them, since an export of the text model would leave behind what a run may have trained.
bool require_usable_tower(const Checkpoint& source, const ResolvedModel& resolved) {
  std::shared_ptr<const ModelWeights> whole;
  std::optional<Error> lack =
      refusal_of([&] { whole = load_weights(source, resolved, {.multimodal = true, .is_export = true}); });
  if (whole && !whole->fit.ok() && whole->fit.surplus.empty() && whole->fit.misshapen.empty()) {
    const Tree wanted = whole->expected();
    if (std::ranges::all_of(whole->fit.missing, [&](std::size_t i) { return is_in_tower(wanted[i]); }))
      lack = whole->misfit();
  }
  if (!lack || resolved.allow.mismatch) return whole && whole->fit.ok();
  throw advise(about("its towers cannot be exported", *lack), {},
               "export the text model alone with --text-only");
}

// The original's config may not count the prediction layers that only the checkpoint has.
void count_own_predictions(const ModelWeights& weights, Converted& out) {
  const std::int64_t count = weights.model.predictions();
  if (count > 0 && out.config && weights.record.original.empty())
    recount_predictions(parse_config(*out.config, kConfigFile), count, std::less<>(), out);
}

// Returns whether `folder` has weights. A clone without Git LFS has only pointers to them.
bool has_weight_files(const Location& folder) {
  return std::ranges::any_of(list_if_present(folder), [&](const Entry& file) {
    return file.name.ends_with(".safetensors") && !holds_lfs_pointer(folder / file.name);
  });
}

}  // namespace

Original::Original(const Checkpoint& source, const ResolvedModel& resolved, const ConvertOptions& options)
    : options_(options) {
  if (options.text_only) return;
  ConversionRecord record = ConversionRecord::read(source.provenance);
  is_untrained_ = !record.family.empty() && record.run_flags.empty() && options.adapter.path.empty();
  BoundRecipe model = resolved.model;
  Tree own;
  if (std::optional<Unwrapped> maxtext = unwrap_weights(source.tree)) {
    own = std::move(maxtext->weights);
    record.apply_to(model);
    holds_tower_ = std::ranges::any_of(own, is_in_tower);
  } else if (std::optional<LibraryTree> other = unwrap_library(source.tree)) {
    holds_tower_ = !leave_out_tower(other->weights, *other->library).empty();
  }
  for (const Leaf& leaf : own) held_paths_.insert(join(leaf.path));
  if (const auto stranded = stranded_weights(std::move(own), model, holds_tower_); !stranded.empty()) {
    findings_.notes.push_back(fmt::format(
        "nothing is taken from an original model, since the checkpoint has its own {}", listed(stranded, 1)));
    if (!holds_tower_ && model.has_tower()) require_usable_tower(source, resolved);
    return;
  }
  // A user's recipe may make every export a text model.
  std::ignore = edit_config_of_whole(model);
  if (model.config()["model_type"] != resolved.model.config()["model_type"]) return;
  can_complete_ = true;

  if (const std::optional<Location> named = named_folder(resolved.config_path))
    try_named(*named, record, resolved);
  if (!found_ && !record.original.empty()) try_recorded(record, resolved);
  // Stock MaxText does not record that it has a tower, which it may have trained.
  if (!found_ && holds_tower_ && !held_paths_.empty() && model.has_tower() && !model.is_multimodal())
    tower_fits_ = require_usable_tower(source, resolved);
}

std::optional<Original::Found> Original::with_rest(Checkpoint candidate,
                                                   const ResolvedModel& resolved) const {
  if (holds_maxtext_model(candidate.tree) || library_of(candidate.tree) != nullptr) return std::nullopt;
  ResolvedModel described = resolved;
  const bool has_config = candidate.files.contains(kConfigFile);
  const Value config = has_config ? load_config(candidate.files.at(kConfigFile)) : resolved.model.config();
  described.model = BoundRecipe(resolved.model.shared_recipe(), config);
  described.quantization = own_quantization(candidate, config);
  described.allow = {};
  const std::optional<DType> dtype = requested_dtype(options_.dtype);
  auto weights = load_weights(candidate, described, {.dtype = dtype});
  require_no_stray_prediction(*weights);
  RestOfModel rest(candidate.tree, *weights, dtype);
  if (rest.parts().empty()) return std::nullopt;
  // With its tower, the model shows how the tower's names are spelled, and whether it fits the config.
  if (weights->model.has_tower()) {
    const auto whole =
        probe([&] { return load_weights(candidate, described, {.multimodal = true, .dtype = dtype}); });
    if (whole && whole->found.tree.size() > weights->found.tree.size()) weights = whole;
  }
  Found found{std::make_shared<const Checkpoint>(std::move(candidate)), weights, std::move(rest)};
  found.held = parts_held(found);
  if (found.checkpoint->location.store->traits().is_remote) return found;
  // A prediction layer that a run has trained goes with the model's own embedding and head.
  if (!is_untrained_ && found.held.size() == found.rest.parts().size()) return found;
  for (const auto& copy : weights->model.duplicates(BoundRecipe::Copies::kMayDiffer)) {
    if (copy_differs(copy, *weights, options_.resources)) found.false_copies.insert(copy.name);
  }
  if (is_untrained_) found.held = parts_held(found);
  return found;
}

std::set<std::string> Original::parts_held(const Found& found) const {
  const ModelWeights& theirs = *found.weights;
  std::vector<Mapping> mappings = theirs.mappings;
  // Towers and prediction layers are never stacked. A library has other paths for its tower.
  std::erase_if(mappings, [&](const Mapping& mapping) {
    return !held_paths_.contains(mapping.maxtext[0]) &&
           !(holds_tower_ && is_in_tower({parse_path(mapping.maxtext[0])}));
  });
  std::set<Path> held;
  for (const Leaf& leaf : expected_hf(mappings, DType::kBfloat16)) held.insert(leaf.path);
  for (const Leaf& leaf : theirs.duplicates) {
    if (!found.false_copies.contains(join(leaf.path))) held.insert(leaf.path);
  }
  std::set<std::string> parts;
  for (const auto& [part, tree] : found.rest.parts()) {
    if (std::ranges::all_of(tree, [&](const Leaf& leaf) { return held.contains(leaf.path); }))
      parts.insert(part);
  }
  return parts;
}

std::string Original::objection_to(const Found& found, const ConversionRecord& record,
                                   const ResolvedModel& resolved) const {
  const ModelWeights& theirs = *found.weights;
  if (found.held.size() == found.rest.parts().size())
    return record.original.empty() ? misfit_of_rest(theirs, found.rest) : "";
  if (const std::string how = differing_text_model(theirs, resolved.model); !how.empty())
    return "its text model has other sizes: " + how;
  if (const std::string field = differing_tower(resolved.model.config(), theirs.model.config(), holds_tower_);
      !field.empty())
    return "its config has another " + printable(field);
  if (record.original.empty()) {
    if (const std::optional<Error> lack = refusal_of([&] { require_indexed(*found.checkpoint); }))
      return first_line(*lack);
    const bool fits_config = theirs.fit.missing.empty() && theirs.fit.misshapen.empty();
    if (!fits_config) return "its tensors are not those of its config: " + theirs.misfit().problem();
    const std::string misfit = misfit_of_prediction_layer(theirs, found.rest);
    return misfit.empty() ? misfit_of_rest(theirs, found.rest) : misfit;
  }
  const std::vector<std::string> differing =
      found.rest.differing_parts(record.original_sums, found.held,
                                 found.checkpoint->location.store->traits().is_remote, options_.resources);
  if (differing.empty()) return "";
  for (const std::string& part : differing) {
    if (!found.rest.parts().contains(part))
      return fmt::format("it lacks the {} of {}, which the checkpoint was made from", printable(part),
                         printable(record.original));
  }
  return fmt::format("its {} is not that of {}, which the checkpoint was made from", listed(differing, 3),
                     printable(record.original));
}

void Original::try_named(const Location& folder, ConversionRecord& record, const ResolvedModel& resolved) {
  const std::string name = folder.shown();
  std::optional<Found> found;
  const std::optional<Error> refusal = refusal_of([&] {
    Checkpoint named = open_checkpoint(folder);
    const ConversionRecord theirs = ConversionRecord::read(named.provenance);
    if (record.original.empty() && !theirs.original.empty()) record = theirs;
    found = with_rest(std::move(named), resolved);
  });
  if (refusal && has_weight_files(folder)) {
    unreadable_ = about("the rest of the model cannot come from " + name, *refusal);
    findings_.notes.push_back(fmt::format("nothing is taken from {}: {}", name, first_line(*refusal)));
  }
  if (!found) return;
  if (record.original.empty()) note_unchecked(*found, name);
  if (const std::string objection = objection_to(*found, record, resolved); !objection.empty()) {
    const Error error = mismatch("the rest of the model cannot come from {}: {}", name, objection);
    if (!options_.model.allow.base && !options_.model.allow.mismatch) {
      throw advise(
          error, {},
          "pass --config with the original model; or export the text model alone with --text-only; or, "
          "if this one is meant, add --allow base");
    }
    findings_.warnings.push_back(
        fmt::format("the rest of the model comes from {}, though {}", name, objection));
  }
  found_ = std::move(found);
}

void Original::note_unchecked(const Found& found, const std::string& name) {
  const std::vector<std::string> parts = undescribed_parts(*found.weights, found.rest);
  if (parts.empty()) return;
  findings_.notes.push_back(fmt::format(
      "no recipe describes {}, so those tensors of {} are only partly checked", listed(parts, 3), name));
}

void Original::try_recorded(const ConversionRecord& record, const ResolvedModel& resolved) {
  const std::string name = printable(record.original);
  // A record is data from a file, so it never makes a request.
  if (!record.original.starts_with('/')) {
    findings_.notes.push_back(
        fmt::format("the original is {}, which is read only if --config names it", name));
    return;
  }
  std::optional<Found> found;
  std::string objection;
  try {
    found = with_rest(open_checkpoint(record.original), resolved);
    objection = found ? objection_to(*found, record, resolved) : "it no longer has the rest of the model";
  } catch (const Error& error) {
    if (error.kind() == Error::Kind::kCancelled) throw;
    findings_.notes.push_back(fmt::format("the original {} is not at hand: {}", name, first_line(error)));
    return;
  }
  if (found && objection.empty()) {
    for (const auto& [part, tree] : found->rest.parts()) {
      if (!record.original_sums.contains(part) && !found->held.contains(part))
        objection = "the conversion did not have its " + printable(part);
    }
  }
  if (objection.empty()) {
    found_ = std::move(found);
  } else {
    findings_.warnings.push_back(fmt::format("nothing is taken from {}, since {}", name, objection));
  }
}

LoadOptions Original::adjusted(LoadOptions options) const {
  if (options_.text_only) options.multimodal = false;
  if (tower_fits_) options.multimodal = true;
  if (!found_) return options;
  const BoundRecipe& theirs = found_->weights->model;
  options.gets_rest = true;
  options.multimodal = holds_tower_ && options.multimodal.value_or(theirs.has_tower());
  options.choices = theirs.choices();
  for (const auto& [choice, form] : theirs.hidden_choices()) options.choices.erase(choice);
  return options;
}

std::set<Path> Original::complete(const ModelWeights& weights, Converted& out) const {
  std::set<Path> taken;
  if (found_) {
    taken = take_rest(weights, out);
    count_own_predictions(weights, out);
  } else {
    say_how_to_get_rest(weights, out);
  }
  require_tower_of_class(weights, out);
  return taken;
}

void Original::require_tower_of_class(const ModelWeights& weights, Converted& out) const {
  const auto is_tower = [](const Leaf& leaf) { return is_known("tower_tensors", join(leaf.path)); };
  if (!class_needs_tower(weights.model.config()) || std::ranges::any_of(out.tree, is_tower)) return;
  const Error lack = mismatch(
      "its config names {}, and the export would lack that class's vision tower, which transformers would "
      "fill with random weights",
      printable(class_of(weights.model.config())));
  // A complete checkpoint was made from a model that had no tower either.
  if (!options_.text_only && !options_.model.allow.mismatch && !weights.record.complete) {
    throw advise(unreadable_.value_or(lack), {},
                 "pass --config with the original's folder, weights included; or export the text model alone "
                 "with --text-only");
  }
  out.warnings.push_back(first_line(lack));
}

void Original::say_how_to_get_rest(const ModelWeights& weights, Converted& out) const {
  BoundRecipe whole(weights.model.shared_recipe(), parse_config(weights.config_text, kConfigFile));
  whole.bind_tensors(weights.found.tree);
  const bool is_cut = edit_config_of_whole(whole).size() < weights.config_edits.size();
  const auto is_lacking = [&](const auto& part) {
    return std::ranges::none_of(out.tree,
                                [&](const Leaf& leaf) { return join(leaf.path).starts_with(part.first); });
  };
  // Without a record, only the original's own tensors show whether it has such parts.
  const bool may_lack = unreadable_ && weights.record.original.empty() && !weights.record.complete &&
                        weights.model.variable("has_unlisted_parts").is_true();
  if (!is_cut && !may_lack && std::ranges::none_of(weights.record.original_sums, is_lacking)) return;
  if (unreadable_ && !options_.model.allow.mismatch)
    throw advise(*unreadable_, {}, "to export the text model alone, add --text-only");
  out.add(findings_);
  if (can_complete_)
    out.notes.emplace_back(
        "to get the rest of the model, pass --config with the original's folder, weights included");
}

std::set<Path> Original::take_rest(const ModelWeights& weights, Converted& out) const {
  keep_float32(*found_->weights, weights, out);
  Tensors own;
  for (const Leaf& leaf : out.tree) own.emplace(join(leaf.path), leaf.tensor);
  std::map<std::string, std::string> repeats;
  for (const auto& [name, original, fix] : found_->weights->model.duplicates()) repeats[name] = original;
  Tree taken;
  std::vector<std::string> parts;
  for (const auto& [part, tree] : found_->rest.parts()) {
    const std::size_t before = taken.size();
    for (const Leaf& leaf : tree) {
      const std::string name = join(leaf.path);
      if (found_->false_copies.contains(name) && !found_->held.contains(part) &&
          own.contains(repeats.at(name)) && own.at(repeats.at(name)).shape() == leaf.tensor.shape()) {
        std::erase_if(out.tree, [&](const Leaf& copy) { return copy.path == leaf.path; });
        taken.push_back(leaf);
        continue;
      }
      if (own.contains(name) || (found_->held.contains(part) && !repeats.contains(name))) continue;
      // A prediction layer's copy of the embedding follows the one that was trained.
      const bool follows = repeats.contains(name) && own.contains(repeats.at(name));
      if (!follows) require_same_vocabulary(leaf, *found_->weights, weights);
      taken.push_back({leaf.path, follows ? own.at(repeats.at(name)) : leaf.tensor});
    }
    if (taken.size() > before) parts.push_back(part);
  }
  if (taken.empty()) {
    append(out.warnings, findings_.warnings);
    return {};
  }
  if (const std::optional<DType> dtype = requested_dtype(options_.dtype)) cast_tree(taken, *dtype, weights);
  out.add(findings_);
  out.notes.push_back(fmt::format("{} of the original {} complete the model: {}",
                                  counted(std::ssize(taken), "tensor"), found_->checkpoint->location.shown(),
                                  listed(parts, 3)));
  std::set<Path> paths;
  for (const Leaf& leaf : taken) {
    if (!repeats.contains(join(leaf.path))) paths.insert(leaf.path);
  }
  append(out.tree, std::move(taken));
  out.original = found_->checkpoint;
  return paths;
}

}  // namespace tensorferry
