#include "weights/load.h"

#include "core/text.h"
#include "format/hf/quantized.h"
#include "match/diagnosis.h"
#include "maxtext/wrapping.h"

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
  for (const auto& [name, original, fix] : weights.model.duplicates()) {
    const auto leaf = std::ranges::find(tree, Path{{name}}, &Leaf::path);
    if (leaf == tree.end() || !leaf->tensor) continue;
    if (weights.model.tensors().contains(original)) {
      weights.findings.left_out.push_back({name, "a copy of " + printable(original)});
      weights.duplicates.push_back(std::move(*leaf));
      tree.erase(leaf);
    } else {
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
  model.set_multimodal(options.multimodal.value_or(false));
  model.choose(options.choices);
  apply_recipe(tree, options, weights);
  // Expanding the rules for thousands of layers takes seconds, which the diagnosis is not worth.
  if (const std::int64_t layers = model.plan().layers; layers > std::max<std::int64_t>(count, 1000))
    throw mismatch("it has only {}, but its config has {}", counted(count, "tensor"),
                   counted(layers, "layer"));
  model.bind_tensors({});  // This frees the names before the next index of them is made.
  weights.findings.add(dequantize_tree(tree, weights.quantization, options.dtype));
  model.bind_tensors(tree);
  model.detect_choices();
  if (!options.keeps_all) set_duplicates_aside(weights);
}

void import_maxtext(Unwrapped unwrapped, const LoadOptions& options, ModelWeights& weights) {
  BoundRecipe& model = weights.model;
  weights.naming = Naming::kMaxText;
  weights.record.apply_to(model);
  if (options.multimodal) model.set_multimodal(*options.multimodal);
  if (options.is_export) model.set_exporting();
  weights.findings.add(unwrapped);
  weights.odd_wrapping = std::move(unwrapped.odd_wrapping);
  weights.stored = std::move(unwrapped.weights);
  apply_recipe(weights.stored, options, weights);
  const LayerPlan plan = model.plan();
  if (const auto refusal = refusal_of([&] { weights.found = flatten_layers(weights.stored, plan); }))
    throw with_kind(Error::Kind::kMismatch, *refusal);
  model.bind_tensors(weights.found.tree);
  if (options.edits_config) weights.config_edits = model.edit_config_for_export();
}

}  // namespace

Tree ModelWeights::expected() const {
  const DType dtype = stated_dtype(model.config()).value_or(DType::kBfloat16);
  return naming == Naming::kMaxText ? expected_maxtext(mappings, dtype) : expected_hf(mappings, dtype);
}

Error ModelWeights::misfit() const { return diagnose(found.tree, expected(), fit).error(); }

std::shared_ptr<const ModelWeights> load_weights(Checkpoint checkpoint, ResolvedModel resolved,
                                                 const LoadOptions& options) {
  const auto weights = std::make_shared<ModelWeights>(ModelWeights{std::move(resolved)});
  weights->record = ConversionRecord::read(checkpoint.provenance);
  if (std::optional<Unwrapped> maxtext = unwrap_weights(checkpoint.tree)) {
    import_maxtext(std::move(*maxtext), options, *weights);
  } else {
    import_hf(std::move(checkpoint.tree), options, *weights);
  }
  weights->mappings = weights->model.mappings();
  weights->fit = match(weights->found.tree, weights->expected());
  return weights;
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
