// Merges into a base that has a library's names, and prepares a library's adapter for any base.
#include "core/text.h"
#include "lora/merger.h"
#include "maxtext/paths.h"
#include "view/lower.h"

namespace tensorferry::lora {

void Merger::merge_into_library(const LibraryTree& stored) {
  Tree& tree = base_.tree;
  for (const LibraryTree::Slot& slot : stored.slots) {
    if (slot.is_factor) tree[slot.leaf].path.clear();
  }
  std::erase_if(tree, [](const Leaf& leaf) { return leaf.path.empty(); });
  if (adapter_.is_maxtexts())
    append(out_.notes, settle_choices(adapter_, *resolved_, &base_, options_.resources));
  const bool has_tower = stored.has_tower() && resolved_.value().model.has_tower();
  const auto base = load_base(base_, {.multimodal = has_tower});
  require_fit(*base, options_.resources);
  const BoundRecipe& model = base->model;
  for (const Leaf& leaf : to_hf(base->mappings, model.tensors(), std::nullopt, {}).tree)
    weights_[plain_name(leaf.path[0].text)] = leaf.tensor;

  Shapes shapes = shapes_of(mappings_);
  find_embedding(shapes);
  Changes changes =
      adapter_.peft ? peft_changes(*adapter_.peft, shapes) : Changes{library_factors(has_tower)};
  const bool unties = is_tied_ && (changes.factors.contains(kHead) || changes.factors.contains(embedding_));
  if (unties || !changes.trained.empty() || !changes.saved.empty()) {
    throw advise(
        invalid("the adapter {}, and is merged into {}'s form only if it has nothing but LoRA factors",
                unties ? "sets the head apart from the embedding" : "holds whole weights",
                stored.library->title),
        {}, "merge it into the Hugging Face model");
  }
  respell(model, changes.factors);
  choose_kernel_dtype(changes.factors);

  const std::vector<Mapping> mappings = plain_mappings(model, *stored.library);
  std::vector<LibraryChange> arrays;
  for (const Mapping& mapping : mappings) {
    LibraryChange change{.mapping = &mapping};
    for (std::size_t part = 0; part < mapping.hf.size(); ++part) {
      const std::string name = mapping.hf_name(part, 0);
      const auto factors = changes.factors.extract(name);
      change.parts.emplace_back();
      if (!factors) continue;
      change.parts.back() = change_of(name, weight(name), factors.mapped(), weight(name).dtype());
      change.weight = model.tensors().at(mapping.maxtext[0]);
    }
    if (change.weight) arrays.push_back(std::move(change));
  }
  if (!changes.factors.empty())
    throw invalid("the adapter changes {}, which is no matrix in {}",
                  printable(changes.factors.begin()->first), stored.library->title);
  const std::map<const Source*, Tensor> merged = merged_library_arrays(arrays);
  adapter_.library != nullptr ? check_library_base(weights_)
                              : check_base([&] { return imported_weights(model); });
  for (Leaf& leaf : tree) {
    const auto found = leaf.tensor ? merged.find(&source_of(leaf.tensor)) : merged.end();
    if (found != merged.end()) leaf.tensor = found->second;
  }
}

// Returns the factors by plain name, or none if the adapter is not a library's.
FactorMap Merger::library_factors(bool has_tower) {
  if (adapter_.library == nullptr) return {};
  if (!has_tower) leave_out_unplaced(leave_out_tower(adapter_.factors, *adapter_.library));
  return adapter_.library_factors(plain_mappings(resolved_.value().model, *adapter_.library));
}

// A library's run has summed its base under its own names. `weights` are the base's, by plain name.
void Merger::check_library_base(const Tensors& weights) {
  std::vector<Mapping> mappings = plain_mappings(resolved_.value().model, *adapter_.library);
  // The run may have had all rows of such a weight, or only the library's.
  std::erase_if(mappings, [](const Mapping& mapping) { return bool(mapping.rule->pad); });
  const auto in_library = [&] {
    Tree tree = to_maxtext(mappings_within(mappings, weights), weights, std::nullopt).tree;
    for (Leaf& leaf : tree) leaf.path.insert(leaf.path.begin(), adapter_.root.begin(), adapter_.root.end());
    return tree;
  };
  check_sums(in_library, {.reads_little = options_.dry_run, .is_maxtexts = false});
}

}  // namespace tensorferry::lora
