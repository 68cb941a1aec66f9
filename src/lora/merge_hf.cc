// Merges into a base that has Hugging Face's names.
#include "core/text.h"
#include "engine/compare.h"
#include "format/hf/quantized.h"
#include "format/hf/wrappers.h"
#include "lora/merger.h"

namespace tensorferry::lora {
namespace {

// An adapter has the names of transformers' modules, which a recipe with `renames` does not find in the
// files. This maps the first to the second, as plain names.
std::map<std::string, std::string> module_names_of(const BoundRecipe& model) {
  if (model.recipe().renamings.empty()) return {};
  BoundRecipe loaded = model;
  choose_loaded_prefix(loaded);
  const Tree modules = expected_hf(plain_mappings(loaded, false), DType::kFloat32);
  const Tree stored = expected_hf(plain_mappings(model, false), DType::kFloat32);
  std::map<std::string, std::string> names;
  for (std::size_t i = 0; i < std::min(modules.size(), stored.size()); ++i)
    names[modules[i].path[0].text] = stored[i].path[0].text;
  return names;
}

}  // namespace

void Merger::merge_into_hf() {
  const Value quantization = resolved_ ? resolved_->quantization : own_quantization(base_, config_);
  out_.add(remove_wrappers(base_.tree, resolved_.has_value()));
  // QLoRA quantized the base as a trainer loads it, which is in bfloat16.
  out_.add(dequantize_tree(base_.tree, quantization, quantization_ ? std::nullopt : dtype_));
  if (!quantization.is_null()) config_ = without_quantization(config_);
  std::erase_if(base_.files, [](const auto& file) { return is_known("quantization_files", file.first); });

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
    if (adapter_.is_maxtexts())
      append(out_.notes, settle_choices(adapter_, *resolved_, base_.location.store ? &base_ : nullptr,
                                        options_.resources));
    load_base(base_, {.multimodal = true, .keeps_all = true});
    for (const auto& [module, stored] : module_names_of(resolved_->model)) {
      if (!leaves.contains(stored)) continue;
      leaves.emplace(module, leaves.at(stored));
      weights_.emplace(module, weights_.at(stored));
    }
  }
  find_embedding(shapes);
  // A tied model's files may hold either name, or both.
  if (is_tied_ && !weights_.contains(embedding_)) weights_[embedding_] = weights_.at(kHead);
  if (is_tied_) weights_[kHead] = weights_.at(embedding_);
  shapes.merge(shapes_of(mappings_));
  const bool has_tower = resolved_ && resolved_->model.has_tower();
  Changes changes =
      adapter_.peft ? peft_changes(*adapter_.peft, shapes) : Changes{library_factors(has_tower)};
  if (resolved_) respell(resolved_->model, changes.factors);
  choose_kernel_dtype(changes.factors);

  Tensors changed = replaced_weights(changes, shapes);
  for (const auto& [name, factors] : changes.factors)
    changed[name] = merged_hf(name, weight(name), factors, weight(name).dtype());
  if (adapter_.library != nullptr) {
    check_library_base(weights_);
  } else if (resolved_) {
    check_base([&] { return imported_weights(resolved_->model); });
  }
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
  if (resolved_) update_copies(resolved_->model, changed);
  for (const auto& [name, tensor] : changed) {
    if (leaves.contains(name)) base_.tree[leaves.at(name)].tensor = tensor;
  }
}

// A prediction layer's copy of the embedding or the head follows the merged one, if it was a true copy.
void Merger::update_copies(const BoundRecipe& model, Tensors& changed) const {
  for (const BoundRecipe::Duplicate& duplicate : model.duplicates(BoundRecipe::Copies::kMayDiffer)) {
    const std::string copy = plain_name(duplicate.name);
    const std::string original = plain_name(duplicate.original);
    if (changed.contains(original) && weights_.contains(copy) &&
        same_weight(weights_.at(copy), weights_.at(original), options_.resources))
      changed.emplace(copy, changed.at(original));
  }
}

// Renames factors that are spelled differently from the base, by way of MaxText's names.
void Merger::respell(const BoundRecipe& model, FactorMap& factors) {
  FactorMap strays;
  for (auto entry = factors.begin(); entry != factors.end();) {
    const auto here = entry++;
    if (!weights_.contains(here->first)) strays.insert(factors.extract(here));
  }
  FactorMap flat = adapter_.is_maxtexts() ? adapter_.flat_factors(model.plan(), alpha_)
                                          : map_all(mappings_, Naming::kHuggingFace, strays);
  if (flat.empty()) return;
  require_kernels(flat, mappings_);
  // `check` asks only whether the shapes fit, and names no target.
  if (!options_.dry_run || options_.to) require_settled(flat, model);
  const std::vector<Mapping> own = plain_mappings(model, false);
  const Shapes expected = shapes_of(own);
  for (auto& [name, pair] : map_all(own, Naming::kMaxText, flat)) {
    if (weight(name).shape() != expected.at(name)) {
      throw mismatch("{} is {}, but its config makes it {}", printable(name),
                     format_shape(weight(name).shape()), format_shape(expected.at(name)));
    }
    if (!factors.emplace(name, std::move(pair)).second)
      throw invalid("the adapter changes {} twice", printable(name));
  }
}

// Returns the text model as MaxText would hold it, without the weights that do not match its config.
Tree Merger::imported_weights(BoundRecipe model) const {
  model.set_multimodal(false);
  return to_maxtext(mappings_within(plain_mappings(model, false), weights_), weights_, std::nullopt).tree;
}

}  // namespace tensorferry::lora
