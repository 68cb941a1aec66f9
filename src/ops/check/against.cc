#include "ops/check/against.h"

#include <algorithm>

#include "core/error.h"
#include "format/any/open.h"
#include "lora/merge.h"
#include "match/diagnosis.h"
#include "maxtext/paths.h"
#include "maxtext/predictions.h"

namespace tensorferry {
namespace {

// The inputs of one check. `model` includes what `against` says of the model, so that the fix command has it.
struct CheckRequest {
  const Checkpoint& checkpoint;
  const std::string& url;
  std::optional<Layout> layout;
  ModelOptions model;
};

CheckReport verdict_of(const Tree& found, const Tree& expected, const Match& result) {
  const auto sizes = [](const Leaf& leaf) {
    const Shape shape = leaf.tensor ? leaf.tensor.shape() : Shape();
    return std::vector(shape.begin(), shape.end());
  };
  CheckReport verdict{.ok = result.ok()};
  for (const std::size_t i : result.missing)
    verdict.missing.push_back({.name = join(expected[i].path), .expected = sizes(expected[i])});
  for (const std::size_t i : result.surplus)
    verdict.surplus.push_back({join(found[i].path), sizes(found[i])});
  for (const auto& [ours, theirs] : result.misshapen)
    verdict.misshapen.push_back({join(found[ours].path), sizes(found[ours]), sizes(expected[theirs])});
  return verdict;
}

CheckReport compare(const Tree& found, const Tree& expected) {
  const Match result = match(found, expected);
  CheckReport verdict = verdict_of(found, expected, result);
  if (!verdict.ok) verdict.diagnosis = diagnose(found, expected, result).error().what();
  return verdict;
}

// Reports a checkpoint that holds all the right weights, but in a form that MaxText does not load.
CheckReport fixable(CheckReport verdict, const Diagnosis& diagnosis, const CheckRequest& request,
                    Layout layout, bool params_only) {
  verdict.ok = false;
  verdict.diagnosis = diagnosis.error().what();
  verdict.fix = fix_command(request.checkpoint, request.url, layout, params_only, request.model);
  return verdict;
}

CheckReport needs_import(const CheckRequest& request, Layout layout) {
  const Library* library = library_of(request.checkpoint.tree);
  return fixable({},
                 {fmt::format("it holds the model's weights under {}'s names, but MaxText's are expected",
                              library != nullptr ? library->title : "Hugging Face")},
                 request, layout, false);
}

Diagnosis diagnose_layers(const FlatTree& flat, Layout layout) {
  const Layout stored = flat.layout.value_or(layout);
  if (stored != layout) {
    const bool scanned = stored == Layout::kScanned;
    const std::string advice =
        flat.old_naming.empty() ? fmt::format(" It loads as it is with scan_layers={}.", scanned) : "";
    return {fmt::format("its layers are {}, but the model expects them {}", name_of(stored), name_of(layout)),
            "",
            fmt::format("it was saved with scan_layers={} and this run sets scan_layers={}.{}", scanned,
                        !scanned, advice)};
  }
  if (!flat.needs.empty()) {
    return {fmt::format("its layers have a naming ({}) that MaxText loads only with {}", flat.old_naming,
                        flat.needs),
            "",
            fmt::format("it was saved with {}. It loads as it is in a run that sets that too.", flat.needs)};
  }
  if (!flat.old_naming.empty()) {
    return {fmt::format("its layers have an older naming ({}), which MaxText does not load", flat.old_naming),
            "", "it was saved by a release of MaxText whose decoder named its layers otherwise."};
  }
  return {
      flat.odd_stacking.empty() ? "its layers are arranged otherwise than the model's" : flat.odd_stacking,
      "",
      "it was saved by another release of MaxText, or with another param_scan_axis or "
      "inhomogeneous_layer_cycle_interval."};
}

// Checks first whether the weights are the model's at all, and then whether MaxText will find them. `stored`
// and `flat` are the checkpoint's weights without their wrapping, and `wanted` is the model's flat form.
CheckReport check_layers(const Tree& stored, const FlatTree& flat, const std::string& odd_wrapping,
                         Tree wanted, const LayerPlan& plan, const CheckRequest& request) {
  const Layout layout = request.layout.value_or(flat.layout.value_or(Layout::kScanned));
  if (CheckReport verdict = compare(flat.tree, wanted); !verdict.ok) {
    verdict.notes = flat.notes;
    if (flat.layout) {
      verdict.notes.push_back(
          fmt::format("its layers are {}; layer N of the model is shown as layers_N", name_of(*flat.layout)));
    }
    return verdict;
  }

  const bool is_wrapped = !odd_wrapping.empty();
  const Tree expected = place_layers(std::move(wanted), plan, layout);
  const Match result = match(stored, expected);
  CheckReport verdict = verdict_of(stored, expected, result);
  if (!result.ok()) {
    Diagnosis diagnosis = diagnose_layers(flat, layout);
    diagnosis.evidence = contrast(stored, expected, result) +
                         fmt::format(" Rearranged, the others give all the {} that the model lacks.",
                                     expected.size() - result.matched.size());
    return fixable(std::move(verdict), diagnosis, request, layout, is_wrapped);
  }
  if (is_wrapped) {
    return fixable(
        std::move(verdict),
        {fmt::format("its weights are {}, but pre-training's load_parameters_path looks under params/params",
                     odd_wrapping),
         "", "it was saved by fine-tuning, by reinforcement learning or by generate_param_only_checkpoint."},
        request, layout, true);
  }
  const bool scanned = layout == Layout::kScanned;
  if (!flat.has_one_layout && request.checkpoint.scan_layers.value_or(scanned) != scanned) {
    return fixable(std::move(verdict),
                   {fmt::format("its layers are {}, but its metadata says scan_layers={}, and MaxText goes "
                                "by that when it decodes",
                                name_of(layout), !scanned),
                    "", "its tensors were rewritten and its _CHECKPOINT_METADATA was not."},
                   request, layout, false);
  }
  return verdict;
}

CheckReport against_config(const CheckRequest& request) try {
  const Checkpoint& checkpoint = request.checkpoint;
  const auto weights = load_weights(checkpoint, require_model(checkpoint, request.model, Prefer::kNamed));
  CheckReport verdict;
  if (weights->naming == Naming::kMaxText) {
    verdict = check_layers(weights->stored, weights->found, weights->odd_wrapping, weights->expected(),
                           weights->model.plan(), request);
  } else {
    verdict = weights->fit.ok() ? CheckReport{.ok = true}
                                : verdict_of(weights->found.tree, weights->expected(), weights->fit);
    if (!verdict.ok) verdict.diagnosis = weights->misfit().what();
    if (verdict.ok && request.layout) verdict = needs_import(request, *request.layout);
  }
  for (const auto* notes : {&weights->findings.notes, &weights->notes})
    verdict.notes.insert(verdict.notes.begin(), notes->begin(), notes->end());
  if (weights->library != nullptr) append(verdict.notes, weights->findings.warnings);
  append(verdict.notes, not_compared(weights->findings.left_out));
  return verdict;
} catch (const Error& error) {
  if (error.kind() != Error::Kind::kMismatch) throw failure("check", request.checkpoint.location, error);
  return {.diagnosis = error.what()};
}

// An unscanned tree may not show how it would be scanned. A config does, and unscanned layers need no
// pattern.
LayerPlan plan_of_other(const Checkpoint& other, const FlatTree& flat, const CheckRequest& request) {
  if (flat.plan) return *flat.plan;
  if (request.layout != Layout::kScanned) return uniform_plan(std::ssize(flat.tree));
  return require_model(other, request.model, Prefer::kNamed).model.plan();
}

// Only a config tells which modules of a scanned tree are unused copies.
FlatTree flatten_other(const Tree& weights, const Checkpoint& described, const CheckRequest& request) {
  const std::optional<FlatTree> flat = probe([&]() -> std::optional<FlatTree> {
    const LayerPlan plan = require_model(described, request.model).model.plan();
    if (plan.borrowers.empty()) return std::nullopt;
    return flatten_layers(weights, plan);
  });
  return flat ? *flat : flatten_layers(weights, std::nullopt);
}

CheckReport against_checkpoint(const Checkpoint& other, CheckRequest request) {
  const Checkpoint& checkpoint = request.checkpoint;
  const std::optional<Unwrapped> theirs = unwrap_weights(other.tree);
  std::optional<Unwrapped> ours = unwrap_weights(checkpoint.tree);
  const bool is_importable =
      checkpoint.format == Checkpoint::Format::kHuggingFace || library_of(checkpoint.tree) != nullptr;
  if (const auto form = ours || theirs ? std::nullopt : unwrap_library(other.tree)) {
    const auto own = unwrap_library(checkpoint.tree);
    if (own && own->library == form->library && !own->weights.empty())
      return compare(own->weights, form->weights);
  }
  if (ours && !theirs && other.files.contains(kConfigFile)) {
    request.model.config = other.files.at(kConfigFile).path;
    return against_config(request);
  }
  if (!theirs) return compare(checkpoint.tree, other.tree);
  if (!ours && !is_importable) return compare(checkpoint.tree, theirs->weights);

  if (ours) append(ours->left_out, leave_out_predictions(ours->weights, theirs->weights));
  // Whatever loads the other checkpoint loads an identical tree, however unusual its naming or wrapping.
  if (ours && ours->odd_wrapping == theirs->odd_wrapping && !request.layout) {
    if (CheckReport verdict = compare(ours->weights, theirs->weights); verdict.ok) {
      append(verdict.notes, not_compared(ours->left_out));
      return verdict;
    }
  }
  FlatTree flat =
      flatten_other(theirs->weights, other.files.contains(kConfigFile) ? other : checkpoint, request);
  if (!request.layout) request.layout = flat.layout;
  if (!ours) {
    Tree imported = trying_to("check", checkpoint.location, [&] {
      const ResolvedModel resolved = require_model(checkpoint, request.model);
      const bool with_tower = resolved.model.has_tower() && std::ranges::any_of(flat.tree, is_in_tower);
      return flat_weights(*load_weights(checkpoint, resolved, {.multimodal = with_tower}), {}, {}).tree;
    });
    leave_out_predictions(imported, flat.tree);
    const CheckReport verdict = compare(imported, flat.tree);
    return verdict.ok ? needs_import(request, request.layout.value_or(Layout::kScanned)) : verdict;
  }
  const LayerPlan plan = plan_of_other(other, flat, request);
  if (request.model.config.empty() && request.model.model.empty() && other.files.contains(kConfigFile) &&
      !checkpoint.files.contains(kConfigFile)) {
    request.model.config = other.files.at(kConfigFile).path;
  }
  FlatTree found;
  if (const auto refusal = refusal_of([&] { found = flatten_layers(ours->weights, plan); }))
    return {.diagnosis = refusal->what(), .notes = not_compared(ours->left_out)};
  CheckReport verdict =
      check_layers(ours->weights, found, ours->odd_wrapping, std::move(flat.tree), plan, request);
  append(verdict.notes, not_compared(ours->left_out));
  return verdict;
}

// Returns nullopt for a config or a model folder: there the config is what counts, and the weights may be
// absent.
std::optional<Checkpoint> open_other(const Location& location, const std::string& against) {
  if (location.is_file() && against.ends_with(".json")) return std::nullopt;
  try {
    Checkpoint other = open_checkpoint(against);
    if (other.format != Checkpoint::Format::kHuggingFace) return other;
  } catch (const Error& error) {
    if (!is_about_input(error) || !location.is_folder() || !(location / kConfigFile).is_file()) throw;
  }
  return std::nullopt;
}

Checkpoint model_without_data(const ModelOptions& options) {
  Checkpoint base{.location = {nullptr, "of the config"}};
  BoundRecipe model = require_model(base, options).model;
  model.set_multimodal(model.has_tower());
  base.tree = expected_hf(model.mappings(), DType::kFloat32);
  return base;
}

// Checks whether an adapter fits `base` or, with no base, the model of the request. With a layout it must
// also be in the form that `lora.lora_restore_path` loads.
CheckReport adapter_against(std::optional<Checkpoint> base, const CheckRequest& request) {
  auto [adapter, url, layout, model] = request;
  const std::optional<Layout> stored = layout_of(adapter.tree);
  if (!base) {
    base = model_without_data(model);
  } else if (!layout && stored) {
    layout = layout_of(base->tree);
  }
  try {
    // Only the shapes matter here.
    lora::Adapter factors(adapter, {.quantize = "none"});
    if (!factors.settings.alpha()) factors.settings.set("lora_alpha", 1.0);
    lora::merge_adapter(*base, std::move(factors), {.dry_run = true, .model = model});
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::kMismatch) throw;
    return {.diagnosis = error.what()};
  }

  CheckReport verdict;
  const auto is_wrapped = [](const Leaf& leaf) {
    return is_factor(leaf) && leaf.path.front().text == "params";
  };
  if (const Library* library = library_of(adapter.tree); library != nullptr || lora::is_peft(adapter)) {
    if (layout)
      verdict.diagnosis = fmt::format("it fits the model, but it is in {}'s form, and MaxText's is expected",
                                      library != nullptr ? library->title : "PEFT");
  } else if (stored && layout && stored != layout &&
             !flatten_layers(adapter.tree, std::nullopt).has_one_layout) {
    verdict.diagnosis = fmt::format("it fits the model, but its layers are {} and the model expects them {}",
                                    name_of(*stored), name_of(*layout));
  } else if (std::ranges::any_of(adapter.tree, is_wrapped)) {
    verdict.diagnosis =
        "it fits the model, but its factors are under params, where lora.lora_restore_path does not look";
  }
  if (verdict.diagnosis.empty()) return {.ok = true};
  ModelOptions named = model;
  if (named.config.empty() && named.model.empty() && base->files.contains(kConfigFile))
    named.config = base->location.path;
  verdict.fix = fix_command(adapter, url, layout.value_or(stored.value_or(Layout::kScanned)), false, named);
  return verdict;
}

}  // namespace

CheckReport check_against(const Checkpoint& checkpoint, const std::string& url, const std::string& against,
                          std::optional<Layout> layout, const ModelOptions& model) {
  CheckRequest request{checkpoint, url, layout, model};
  const Location location = locate(against);
  const auto is_adapter = [](const Checkpoint& some) {
    const lora::Content content = lora::content_of(some);
    return content == lora::Content::kPeft || content == lora::Content::kFactors;
  };
  if (!location.stat() && against.find('/') == std::string::npos && !against.ends_with(".json")) {
    request.model.model = against;
  } else if (const std::optional<Checkpoint> other = open_other(location, against)) {
    if (is_adapter(checkpoint) && !is_adapter(*other)) return adapter_against(other, request);
    return against_checkpoint(*other, request);
  } else {
    const bool is_weights_file = location.is_file() && !against.ends_with(".json");
    request.model.config = is_weights_file ? location.parent().path : against;
  }
  if (!is_adapter(checkpoint)) return against_config(request);
  // A model folder's own weights also serve for a family that has no recipe.
  const bool has_weights = location.is_folder() && holds_safetensors(location);
  return adapter_against(has_weights ? std::optional(open_checkpoint(location)) : std::nullopt, request);
}

}  // namespace tensorferry
