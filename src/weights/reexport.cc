// Exports a tree that has Hugging Face's names already. It keeps every tensor, towers too, and goes through
// the check of export_hf() wherever a recipe knows the model.
#include <algorithm>

#include "core/text.h"
#include "format/hf/quantized.h"
#include "format/hf/wrappers.h"
#include "weights/export.h"
#include "weights/ordering.h"

namespace tensorferry {
namespace {

// Hugging Face's names are one key each, with dots in it.
void require_flat_names(const Checkpoint& source) {
  const auto is_foreign = [](const Leaf& leaf) { return leaf.tensor && leaf.path.size() != 1; };
  const auto is_dotted = [](const Leaf& leaf) {
    return leaf.tensor && join(leaf.path).find('.') != std::string::npos;
  };
  const auto foreign = std::ranges::find_if(source.tree, is_foreign);
  if (foreign == source.tree.end() &&
      (source.format == Checkpoint::Format::kHuggingFace || std::ranges::any_of(source.tree, is_dotted)))
    return;
  throw advise(mismatch("its tensors have neither MaxText's names nor Hugging Face's{}",
                        foreign == source.tree.end() ? "" : ": one is " + printable(foreign->path)),
               {}, "keep the tree as it is with --to orbax or --to safetensors");
}

bool has_codes(const Tree& tree) {
  return std::ranges::any_of(tree, [](const Leaf& leaf) {
    return leaf.tensor && leaf.tensor.rank() > 1 && !is_wide_float(leaf.tensor.dtype());
  });
}

// A classifier or an embedding model has its own head, or none, in the place of the recipe's.
bool differs_only_by_task(const ModelWeights& weights) {
  const Value classes = weights.model.config()["architectures"];
  const bool generates =
      classes.list().empty() || is_known("generating_classes", classes.list().front().plain());
  if (generates && !weights.files.contains(kModulesFile)) return false;
  const Tree expected = weights.expected();
  return weights.fit.misshapen.empty() &&
         std::ranges::all_of(weights.fit.missing,
                             [&](std::size_t i) { return is_known("heads", join(expected[i].path)); }) &&
         std::ranges::all_of(weights.fit.surplus, [&](std::size_t i) {
           return is_known("task_heads", join(weights.found.tree[i].path));
         });
}

// Returns the weights if they fit their recipe, or null if no recipe can say that they do not.
std::shared_ptr<const ModelWeights> checked_weights(const Checkpoint& source, ResolvedModel resolved,
                                                    const Resources& resources, Converted& out) {
  resolved.model.require_unambiguous();
  resolved.allow = {};
  if (!has_codes(source.tree) && !has_packed_weights(source.tree)) resolved.quantization = {};
  std::shared_ptr<const ModelWeights> weights;
  const std::optional<Error> refusal = refusal_of([&] { weights = load_weights(source, resolved); });
  if (refusal && refusal->kind() != Error::Kind::kInvalid) throw Error(*refusal);
  if (refusal) {
    // The recipe refuses what MaxText lacks, and transformers may well have it.
    weights = probe([&] { return load_weights(source, resolved, {.keeps_all = true}); });
    if (weights && (weights->fit.matched.empty() || !weights->fit.misshapen.empty()))
      require_fit(*weights, resources);
    out.notes.push_back("its tensors are not checked against its config, since " + first_line(*refusal));
    return nullptr;
  }
  if (weights->fit.ok() || !differs_only_by_task(*weights)) require_fit(*weights, resources);
  return weights;
}

// Gives the tensors the only form that transformers loads, where the recipe reads several.
void respell_for_export(const ModelWeights& weights, Converted& out) {
  BoundRecipe exporting = weights.model;
  exporting.set_exporting();
  const std::vector<Mapping> wanted = exporting.mappings();
  const std::vector<Mapping> stored = mappings_apart(weights.mappings, wanted);
  if (stored.empty()) return;
  std::set<Path> old;
  for (const Leaf& leaf : expected_hf(stored, DType::kFloat32)) old.insert(leaf.path);
  Tensors own;
  for (const Leaf& leaf : out.tree) own.emplace(join(leaf.path), leaf.tensor);
  Tensors flat;
  for (const Leaf& leaf : to_maxtext(stored, own, std::nullopt).tree)
    flat.emplace(join(leaf.path), leaf.tensor);
  std::erase_if(out.tree, [&](const Leaf& leaf) { return old.contains(leaf.path); });
  const Tree respelled = to_hf(mappings_apart(wanted, weights.mappings), flat, std::nullopt, {}).tree;
  append(out.tree, respelled);
  out.notes.push_back(fmt::format("{} are joined into {}, as transformers loads them",
                                  counted(std::ssize(old), "tensor"), respelled.size()));
}

}  // namespace

void reexport_hf(Checkpoint source, const std::optional<ResolvedModel>& resolved,
                 const ConvertOptions& options, Converted& out) {
  const std::optional<DType> dtype = requested_dtype(options.dtype);
  const bool is_checked = !options.model.allow.mismatch;
  const std::string text = out.config ? *out.config : read_config(out.files.at(kConfigFile));
  const Value config = parse_config(text, kConfigFile);
  if (is_checked) require_flat_names(source);
  out.add(remove_wrappers(source.tree, resolved.has_value()));

  std::shared_ptr<const ModelWeights> weights;
  try {
    if (resolved) weights = checked_weights(source, *resolved, options.resources, out);
    if (const auto cause = known_cause(evidence_of(source)); !weights && cause && cause->is_unusable)
      throw advise(mismatch("it holds no usable model"), cause->cause, cause->fix);
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::kMismatch) throw;
    if (is_checked) throw advise(error, {}, "to write it all the same, add --allow mismatch");
    out.warnings.push_back(first_line(error));
  }
  if (!resolved)
    out.notes.emplace_back("no recipe knows this model, so its tensors are not checked against its config");

  const Value method = quantization_of(config)["quant_method"];
  const bool is_loadable = method.is_true() && method != "modelopt";
  const Value quantization = resolved ? resolved->quantization : own_quantization(source, config);
  out.tree = std::move(source.tree);
  if (!dtype && is_loadable && has_codes(out.tree)) return;
  try {
    if (has_codes(out.tree) || has_packed_weights(out.tree))
      out.add(dequantize_tree(out.tree, quantization, dtype));
  } catch (const Error& error) {
    throw advise(with_known_cause(error, {.maker = source.maker}), {},
                 "or copy the tensors as they are with --to safetensors");
  }
  if (weights) respell_for_export(*weights, out);
  restate_config(text, config, dtype, std::nullopt, out);
  if (dtype) cast_tree(out.tree, *dtype, resolved);
}

}  // namespace tensorferry
