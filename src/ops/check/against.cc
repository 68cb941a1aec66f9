#include "ops/check/against.h"

#include "core/error.h"
#include "core/text.h"
#include "format/any/open.h"
#include "format/model_files.h"
#include "lora/adapter.h"
#include "lora/judge.h"
#include "match/diagnosis.h"
#include "ops/check/fix_command.h"
#include "ops/diff/comparable.h"
#include "weights/load.h"

namespace tensorferry {
namespace {

// What was asked. `model` includes what `against` says of the model, so that the mending command has it too.
struct Question {
  const Checkpoint& checkpoint;
  const std::string& url;
  std::optional<Layout> layout;
  ModelOptions model;
};

// The two sides under MaxText's names, without wrappings.
struct Sides {
  Tree found;     // with its layers as stored
  Tree expected;  // in the flat form
  LayerPlan plan;
  std::string odd_wrapping;
};

Verdict verdict_of(const Tree& found, const Tree& expected, const Match& result) {
  const auto sizes = [](const Leaf& leaf) {
    const Shape shape = leaf.tensor ? leaf.tensor.shape() : Shape();
    return std::vector(shape.begin(), shape.end());
  };
  Verdict verdict{.matches = result.ok()};
  for (const std::size_t i : result.missing)
    verdict.missing.push_back({.name = join(expected[i].path), .expected = sizes(expected[i])});
  for (const std::size_t i : result.surplus)
    verdict.surplus.push_back({join(found[i].path), sizes(found[i])});
  for (const auto& [ours, theirs] : result.misshapen)
    verdict.misshapen.push_back({join(found[ours].path), sizes(found[ours]), sizes(expected[theirs])});
  return verdict;
}

Verdict compare(const Tree& found, const Tree& expected) {
  const Match result = match(found, expected);
  Verdict verdict = verdict_of(found, expected, result);
  if (!verdict.matches) verdict.diagnosis = diagnose(found, expected, result).text();
  return verdict;
}

// For a checkpoint that holds all the right weights, in a form that MaxText does not load.
Verdict fixable(Verdict verdict, const Diagnosis& diagnosis, const Question& question, Layout layout,
                bool params_only) {
  verdict.matches = false;
  verdict.diagnosis = diagnosis.text();
  verdict.fix = fix_command(question.checkpoint, question.url, layout, params_only, question.model);
  return verdict;
}

Verdict needs_import(const Question& question, Layout layout) {
  return fixable({}, {"it holds the model's weights under Hugging Face's names, but MaxText's are expected"},
                 question, layout, false);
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

// First whether the weights are the model's at all, then whether MaxText will find them.
Verdict check_layers(Sides sides, const Question& question) {
  FlatTree flat;
  try {
    flat = flatten_layers(sides.found, sides.plan);
  } catch (const Error& error) {
    return {.diagnosis = error.what()};
  }
  const Layout layout = question.layout.value_or(flat.layout.value_or(Layout::kScanned));
  if (Verdict verdict = compare(flat.tree, sides.expected); !verdict.matches) {
    verdict.notes = flat.notes;
    if (flat.layout) {
      verdict.notes.push_back(
          fmt::format("its layers are {}; layer N of the model is shown as layers_N", name_of(*flat.layout)));
    }
    return verdict;
  }

  const bool is_wrapped = !sides.odd_wrapping.empty();
  const Tree expected = place_layers(std::move(sides.expected), sides.plan, layout);
  const Match result = match(sides.found, expected);
  Verdict verdict = verdict_of(sides.found, expected, result);
  if (!result.ok()) {
    Diagnosis diagnosis = diagnose_layers(flat, layout);
    diagnosis.evidence = contrast(sides.found, expected, result) +
                         fmt::format(" Rearranged, the others give all the {} that the model lacks.",
                                     expected.size() - result.matched.size());
    return fixable(std::move(verdict), diagnosis, question, layout, is_wrapped);
  }
  if (is_wrapped) {
    return fixable(
        std::move(verdict),
        {fmt::format("its weights are {}, but pre-training's load_parameters_path looks under params/params",
                     sides.odd_wrapping),
         "", "it was saved by fine-tuning, by reinforcement learning or by generate_param_only_checkpoint."},
        question, layout, true);
  }
  const bool scanned = layout == Layout::kScanned;
  if (question.checkpoint.scan_layers.value_or(scanned) != scanned) {
    return fixable(std::move(verdict),
                   {fmt::format("its layers are {}, but its metadata says scan_layers={}, and MaxText goes "
                                "by that when it decodes",
                                name_of(layout), !scanned),
                    "", "its tensors were rewritten and its _CHECKPOINT_METADATA was not."},
                   question, layout, false);
  }
  return verdict;
}

Verdict against_config(const Question& question) try {
  const Checkpoint& checkpoint = question.checkpoint;
  ResolvedModel resolved = require_model(checkpoint, question.model, Prefer::kNamed);
  BoundRecipe& model = resolved.model;
  Converted sifted{.notes = std::move(resolved.notes)};
  Verdict verdict;
  if (const std::optional<Unwrapped> maxtext = unwrap_weights(checkpoint.tree)) {
    sift_maxtext(*maxtext, ConversionRecord::read(checkpoint.provenance), model, sifted);
    verdict = check_layers({std::move(sifted.tree), expected_maxtext(model.mappings(), nominal_dtype(model)),
                            model.plan(), maxtext->odd_wrapping},
                           question);
  } else {
    sift_hf(checkpoint.tree, resolved, sifted);
    verdict = compare(sifted.tree, expected_hf(model.mappings(), nominal_dtype(model)));
    if (verdict.matches && question.layout) verdict = needs_import(question, *question.layout);
  }
  verdict.notes.insert(verdict.notes.begin(), sifted.notes.begin(), sifted.notes.end());
  append(verdict.notes, not_compared(sifted.left_out));
  return verdict;
} catch (const Error& error) {
  if (error.kind() != Error::Kind::kMismatch) throw failure("check", question.checkpoint.location, error);
  return {.diagnosis = error.what()};
}

// An unscanned tree may not tell how it is scanned. A config does, and unscanned layers need no telling.
LayerPlan plan_of(const Checkpoint& other, const FlatTree& flat, const Question& question) {
  if (flat.plan) return *flat.plan;
  if (question.layout != Layout::kScanned) return {"uniform", std::ssize(flat.tree)};
  return require_model(other, question.model, Prefer::kNamed).model.plan();
}

Verdict against_checkpoint(const Checkpoint& other, Question question) {
  const Checkpoint& checkpoint = question.checkpoint;
  const std::optional<Unwrapped> theirs = unwrap_weights(other.tree);
  std::optional<Unwrapped> ours = unwrap_weights(checkpoint.tree);
  const bool is_hugging_face = checkpoint.format == Checkpoint::Format::kHuggingFace;
  if (ours && !theirs && other.files.contains(kConfigFile)) {
    question.model.config = other.files.at(kConfigFile).path;
    return against_config(question);
  }
  if (!theirs) return compare(checkpoint.tree, other.tree);
  if (!ours && !is_hugging_face) return compare(checkpoint.tree, theirs->weights);

  // Whatever loads the other checkpoint loads its like, be the naming or the wrapping ever so unusual.
  if (ours && ours->odd_wrapping == theirs->odd_wrapping && !question.layout) {
    if (Verdict verdict = compare(ours->weights, theirs->weights); verdict.matches) {
      append(verdict.notes, not_compared(ours->left_out));
      return verdict;
    }
  }
  FlatTree flat = flatten_layers(theirs->weights, std::nullopt);
  if (!question.layout) question.layout = flat.layout;
  if (!ours) {
    const ConvertOptions options{
        .to = Target::kMaxText, .layout = Layout::kUnscanned, .model = question.model};
    const Tree imported =
        unwrap_weights(translate(checkpoint, options, "check").tree).value_or(Unwrapped{}).weights;
    const Verdict verdict = compare(flatten_layers(imported, flat.plan).tree, flat.tree);
    return verdict.matches ? needs_import(question, question.layout.value_or(Layout::kScanned)) : verdict;
  }
  const LayerPlan plan = plan_of(other, flat, question);
  if (question.model.config.empty() && question.model.model.empty() && other.files.contains(kConfigFile) &&
      !checkpoint.files.contains(kConfigFile)) {
    question.model.config = other.files.at(kConfigFile).path;
  }
  Verdict verdict =
      check_layers({std::move(ours->weights), std::move(flat.tree), plan, ours->odd_wrapping}, question);
  append(verdict.notes, not_compared(ours->left_out));
  return verdict;
}

// Nothing for a config, or for a model folder: there the config is what counts, and the weights may be
// absent.
std::optional<Checkpoint> open_other(const Location& location, const std::string& against) {
  if (location.is_file() && against.ends_with(".json")) return std::nullopt;
  try {
    Checkpoint other = open_checkpoint(against);
    if (other.format != Checkpoint::Format::kHuggingFace) return other;
  } catch (const Error&) {
    if (!location.is_folder() || !(location / kConfigFile).is_file()) throw;
  }
  return std::nullopt;
}

}  // namespace

Verdict check_against(const Checkpoint& checkpoint, const std::string& url, const std::string& against,
                      std::optional<Layout> layout, const ModelOptions& model) {
  Question question{checkpoint, url, layout, model};
  const Location location = locate(against);
  const auto is_adapter = [](const Checkpoint& some) {
    const lora::Content content = lora::content_of(some);
    return content == lora::Content::kPeft || content == lora::Content::kFactors;
  };
  if (!location.stat() && against.find('/') == std::string::npos && !against.ends_with(".json")) {
    question.model.model = against;
  } else if (const std::optional<Checkpoint> other = open_other(location, against)) {
    if (is_adapter(checkpoint) && !is_adapter(*other))
      return lora::check_fit(checkpoint, url, other, layout, model);
    return against_checkpoint(*other, question);
  } else {
    const bool is_weights_file = location.is_file() && !against.ends_with(".json");
    question.model.config = is_weights_file ? location.parent().path : against;
  }
  if (!is_adapter(checkpoint)) return against_config(question);
  // A model folder's own weights also serve for a family that has no recipe.
  const bool has_weights = location.is_folder() && holds_safetensors(location);
  return lora::check_fit(checkpoint, url,
                         has_weights ? std::optional(open_checkpoint(location)) : std::nullopt, layout,
                         question.model);
}

}  // namespace tensorferry
