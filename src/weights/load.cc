#include "weights/load.h"

#include <algorithm>

#include "core/text.h"
#include "format/hf/quantized.h"
#include "format/hf/wrappers.h"
#include "match/diagnosis.h"
#include "maxtext/wrapping.h"
#include "weights/constants.h"
#include "weights/fp8_kernels.h"
#include "weights/ordering.h"
#include "weights/rest.h"

namespace tensorferry {
namespace {

void apply_recipe(Tree& tree, const LoadOptions& options, ModelWeights& weights) {
  weights.model.bind_tensors(tree);
  if (options.keeps_all) return;
  weights.model.check_refusals(tree, weights.naming);
  append(weights.findings.left_out, weights.model.leave_out(tree, weights.naming));
}

void set_duplicates_aside(ModelWeights& weights) {
  Tree& tree = weights.found.tree;
  const auto exact =
      mapped(weights.model.duplicates(BoundRecipe::Copies::kExact), &BoundRecipe::Duplicate::name);
  for (const auto& [name, original, fix] : weights.model.duplicates()) {
    const auto leaf = std::ranges::find(tree, Path{{name}}, &Leaf::path);
    if (leaf == tree.end() || !leaf->tensor) continue;
    if (weights.model.tensors().contains(original)) {
      weights.findings.left_out.push_back({name, "a copy of " + printable(original)});
      weights.duplicates.push_back(std::move(*leaf));
      tree.erase(leaf);
    } else if (std::ranges::count(exact, name) > 0) {
      weights.findings.notes.push_back(
          fmt::format("{} stands in for {}, which it repeats", printable(name), printable(original)));
      leaf->path = {{original}};
      weights.model.bind_tensors(tree);
    }
  }
}

void import_hf(Tree stored, const LoadOptions& options, ModelWeights& weights) {
  BoundRecipe& model = weights.model;
  Tree& tree = weights.found.tree = std::move(stored);
  const std::int64_t count = std::ssize(tree);
  weights.findings.add(remove_wrappers(tree, true));
  model.set_multimodal(options.multimodal.value_or(false));
  model.choose(options.choices);
  apply_recipe(tree, options, weights);
  // Expanding the rules for thousands of layers takes seconds, which the diagnosis is not worth.
  if (const std::int64_t layers = model.plan().layers; layers > std::max<std::int64_t>(count, 1000))
    throw mismatch("it has only {}, but its config has {}", counted(count, "tensor"),
                   counted(layers, "layer"));
  model.bind_tensors({});  // This frees the names before the next index of them is made.
  try {
    weights.findings.add(dequantize_tree(tree, weights.quantization, options.dtype));
  } catch (const Error& error) {
    throw with_known_cause(error, {.maker = weights.maker});
  }
  model.bind_tensors(tree);
  model.detect_choices();
  if (options.keeps_all) return;
  set_duplicates_aside(weights);
  set_constants_aside(weights);
}

void edit_config(const LoadOptions& options, ModelWeights& weights) {
  BoundRecipe& model = weights.model;
  weights.config_edits = options.gets_rest ? edit_config_of_whole(model) : model.edit_config_for_export();
}

void import_maxtext(Unwrapped unwrapped, const LoadOptions& options, ModelWeights& weights) {
  BoundRecipe& model = weights.model;
  weights.naming = Naming::kMaxText;
  if (options.multimodal == false && weights.record.multimodal) weights.record.complete = false;
  weights.record.apply_to(model);
  if (options.gets_rest) {
    model.set_maxtext_source(weights.record.family == model.recipe().name, /*is_complete=*/true);
    model.choose(options.choices);
  }
  if (options.multimodal) model.set_multimodal(*options.multimodal);
  if (options.is_export) model.set_exporting();
  weights.findings.add(unwrapped);
  weights.odd_wrapping = std::move(unwrapped.odd_wrapping);
  weights.stored = std::move(unwrapped.weights);
  apply_recipe(weights.stored, options, weights);
  weights.findings.add(dequantize_kernels(weights.stored, options.dtype));
  const LayerPlan plan = model.plan();
  if (const auto refusal = refusal_of([&] { weights.found = flatten_layers(weights.stored, plan); }))
    throw with_kind(Error::Kind::kMismatch, *refusal);
  model.bind_tensors(weights.found.tree);
  if (options.edits_config) edit_config(options, weights);
  if (options.is_export) model.choose_export_prefix();
}

void import_library(LibraryTree stored, const LoadOptions& options, ModelWeights& weights) {
  BoundRecipe& model = weights.model;
  const ConversionRecord& record = weights.record;
  weights.naming = Naming::kLibrary;
  weights.library = stored.library;
  if (!stored.factors.empty()) {
    throw mismatch(
        "it has {}: that is a LoRA factor, and without it the model would not be the one that was "
        "trained; merge it first",
        printable(stored.factors.front().path));
  }
  const bool is_recorded = record.family == model.recipe().name;
  if (is_recorded) model.choose(record.choices);
  if (options.gets_rest) model.choose(options.choices);
  model.set_multimodal(options.multimodal.value_or(is_recorded && record.multimodal));
  if (options.is_export) model.set_exporting();
  model.check_refusals({}, Naming::kLibrary);
  weights.findings.add(stored);
  Tree& tree = weights.found.tree = std::move(stored.weights);
  if (!model.is_multimodal()) {
    for (LeftOut& leaf : leave_out_tower(tree, *weights.library)) {
      if (model.has_tower()) leaf.reason += "; --multimodal carries it";
      weights.findings.left_out.push_back(std::move(leaf));
    }
  }
  const auto is_quantized = [](const Leaf& leaf) { return leaf.path.back().text == "qvalue"; };
  if (const auto leaf = std::ranges::find_if(tree, is_quantized); leaf != tree.end()) {
    throw advise(
        mismatch("it has {}: its weights are quantized", printable(leaf->path)), {},
        "use the checkpoint that they were made from. A QLoRA adapter in it can be exported with --to peft");
  }
  model.bind_tensors(tree);
  append(weights.findings.warnings, follow_library(*weights.library, record, weights));
  edit_config(options, weights);
  model.choose_export_prefix();
}

void leave_out_misfits(ModelWeights& weights) {
  const Tensors& found = weights.model.tensors();
  std::vector<std::string> lacking;
  std::erase_if(weights.mappings, [&](const Mapping& mapping) {
    const std::size_t before = lacking.size();
    const auto expect = weights.naming == Naming::kHuggingFace ? expected_hf : expected_maxtext;
    for (const Leaf& leaf : expect({&mapping, 1}, DType::kFloat32)) {
      if (!found.contains(join(leaf.path))) lacking.push_back(join(leaf.path));
    }
    return lacking.size() > before;
  });
  if (!lacking.empty())
    weights.findings.warnings.push_back("the output lacks what the source lacks of the model: " +
                                        listed(lacking, 3));
  Tree& tree = weights.found.tree;
  const std::vector<std::size_t> surplus = match(tree, weights.expected()).surplus;
  for (const std::size_t i : surplus) {
    weights.findings.left_out.push_back({join(tree[i].path), "the model has no place for it"});
    tree[i].path.clear();
  }
  std::erase_if(tree, [](const Leaf& leaf) { return leaf.path.empty(); });
  weights.fit = match(tree, weights.expected());
}

// Returns the option that leaves out all of `names`, if they are one module or a few tensors.
std::string drop_option(const std::vector<std::string>& names) {
  const std::string module = names.front().substr(0, names.front().find('.') + 1);
  const bool is_module =
      !module.empty() && !is_among(module, {"model.", "language_model.", "layers."}) &&
      std::ranges::all_of(names, [&](const std::string& name) { return name.starts_with(module); });
  return "--drop " + (is_module                              ? printable(shell_word(module + "*"))
                      : names.size() == 1 && !module.empty() ? printable(shell_word(names.front()))
                                                             : "PATTERN");
}

}  // namespace

Tree ModelWeights::expected() const {
  const DType dtype = stated_dtype(model.config()).value_or(DType::kBfloat16);
  return naming == Naming::kHuggingFace ? expected_hf(mappings, dtype) : expected_maxtext(mappings, dtype);
}

Error ModelWeights::misfit() const {
  const Tree wanted = expected();
  Evidence evidence{&found.tree, maker, files.all_names()};
  for (const std::size_t i : fit.missing) evidence.missing.push_back(join(wanted[i].path));
  for (const std::size_t i : fit.surplus) evidence.surplus.push_back(join(found.tree[i].path));
  Error error = with_known_cause(diagnose(found.tree, wanted, fit).error(), evidence);
  if (fit.matched.empty() || !fit.missing.empty() || !fit.misshapen.empty()) return error;
  return advise(error, {}, "if the model does not need that, convert with " + drop_option(evidence.surplus));
}

std::shared_ptr<const ModelWeights> load_weights(Checkpoint checkpoint, ResolvedModel resolved,
                                                 const LoadOptions& options) {
  const auto weights = std::make_shared<ModelWeights>(ModelWeights{std::move(resolved)});
  weights->record = ConversionRecord::read(checkpoint.provenance);
  weights->maker = checkpoint.maker;
  if (std::optional<Unwrapped> maxtext = unwrap_weights(checkpoint.tree)) {
    import_maxtext(std::move(*maxtext), options, *weights);
  } else if (std::optional<LibraryTree> other = unwrap_library(checkpoint.tree)) {
    import_library(std::move(*other), options, *weights);
  } else {
    import_hf(std::move(checkpoint.tree), options, *weights);
  }
  weights->mappings =
      weights->library != nullptr ? weights->model.mappings(*weights->library) : weights->model.mappings();
  weights->fit = match(weights->found.tree, weights->expected());
  if (options.measures && weights->library == nullptr && weights->fit.misshapen.empty() &&
      !weights->model.open_choices().empty()) {
    settle_choices(*weights, options.original, options.resources);
    weights->mappings = weights->model.mappings();
  } else if (options.measures && weights->naming == Naming::kMaxText && weights->record.family.empty() &&
             weights->fit.ok() && !weights->allow.mismatch) {
    require_resemblance(*weights, options.original, options.resources);
  }
  if (weights->allow.mismatch && !options.keeps_all && !weights->fit.ok() && !weights->fit.matched.empty())
    leave_out_misfits(*weights);
  return weights;
}

std::vector<std::string> follow_library(const Library& library, const ConversionRecord& record,
                                        ResolvedModel& resolved) {
  if (!record.family.empty()) return {};
  if (resolved.allow.inexact) return BoundRecipe(resolved.model).edit_config_for(library);
  return mapped(resolved.model.edit_config_for(library), [](const std::string& difference) {
    return difference +
           ". The config is changed to describe the model that was trained; --allow inexact keeps it as it "
           "is";
  });
}

void require_indexed(const Checkpoint& checkpoint) {
  if (checkpoint.unstored.empty()) return;
  const auto weights = probe([&] { return load_weights(checkpoint, require_model(checkpoint, {})); });
  for (const std::string& name : checkpoint.unstored) {
    // What a recipe leaves out, such as a tower, is still a part of the model to transformers.
    Tree alone{{{{name}}}};
    const bool is_harmless =
        weights
            ? weights->fit.missing.empty() && weights->model.leave_out(alone, Naming::kHuggingFace).empty()
            : is_known("heads", name) && checkpoint.files.contains(kConfigFile) &&
                  load_config(checkpoint.files.at(kConfigFile))["tie_word_embeddings"] != false;
    if (is_harmless) continue;
    throw advise(damaged("{} lacks {}, which its index lists", checkpoint.location.shown(),
                         listed(checkpoint.unstored, 3)),
                 "the shards and the index come from different saves.");
  }
}

std::vector<std::string> not_compared(const std::vector<LeftOut>& left_out, const std::string& side) {
  std::map<std::string, std::vector<std::string>> by_reason;
  for (const LeftOut& leaf : left_out) by_reason[leaf.reason].push_back(leaf.name);
  const std::string where = side.empty() ? "" : ", in " + side;
  return mapped(by_reason, [&](const auto& each) {
    return fmt::format("not compared{}: {} ({})", where, listed(each.second, 1), each.first);
  });
}

}  // namespace tensorferry
