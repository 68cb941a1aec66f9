// Merges into a base that has MaxText's names.
#include "core/text.h"
#include "lora/maxtext_factors.h"
#include "lora/merger.h"
#include "view/lower.h"
#include "view/views.h"
#include "weights/ordering.h"

namespace tensorferry::lora {
namespace {

// The layers of a stack share their dtype, so where a new one has another, all of them become float32.
void replace_weights(Tree& flat, const Tree& whole) {
  std::set<std::string> upcast;
  for (const Leaf& leaf : whole) {
    const auto old = std::ranges::find(flat, leaf.path, &Leaf::path);
    if (old == flat.end()) {
      flat.push_back(leaf);
    } else if (std::exchange(old->tensor, leaf.tensor).dtype() != leaf.tensor.dtype()) {
      upcast.insert(kind_of(leaf.path));
    }
  }
  for (Leaf& leaf : flat) {
    if (upcast.contains(kind_of(leaf.path))) leaf.tensor = cast(leaf.tensor, DType::kFloat32);
  }
}

// Returns by plain name those of the `flat` weights that have Hugging Face's values exactly.
Tensors unfolded_weights(std::vector<Mapping> mappings, const Tensors& flat) {
  std::erase_if(mappings, [&](const Mapping& mapping) {
    return mapping.folds() ||
           std::ranges::any_of(expected_maxtext({&mapping, 1}, DType::kFloat32), [&](const Leaf& leaf) {
             const auto found = flat.find(join(leaf.path));
             return found == flat.end() || found->second.shape() != leaf.tensor.shape();
           });
  });
  Tensors weights;
  for (const Leaf& leaf : to_hf(mappings, flat, std::nullopt, {}).tree)
    weights[leaf.path[0].text] = leaf.tensor;
  return weights;
}

}  // namespace

void Merger::merge_into_maxtext(Unwrapped& stored) {
  std::erase_if(stored.weights, is_factor);
  append(out_.left_out, std::exchange(stored.left_out, {}));
  std::optional<LayerPlan> plan = plan_of(resolved_);
  if (resolved_) {
    const bool has_tower = std::ranges::any_of(stored.weights, is_in_tower) && resolved_->model.has_tower();
    load_base({.tree = wrap_weights(stored.weights), .provenance = base_.provenance},
              {.multimodal = has_tower ? std::optional(true) : std::nullopt,
               .measures = true,
               .resources = options_.resources});
    if (to_ != Target::kHuggingFace) append(out_.notes, resolved_->model.notes());
  }
  FlatTree flat = flatten_layers(stored.weights, plan);
  if (!plan) plan = flat.plan;
  for (const Leaf& leaf : flat.tree) weights_[join(leaf.path)] = leaf.tensor;
  choose_kernel_dtype({});

  Tree whole;
  FactorMap factors = library_factors(resolved_ && resolved_->model.is_multimodal());
  factors = adapter_.library != nullptr  ? map_all(mappings_, Naming::kHuggingFace, factors)
            : adapter_.peft && resolved_ ? peft_in_maxtext(*adapter_.peft, resolved_->model, whole)
                                         : adapter_.flat_factors(plan, alpha_);
  std::map<const Source*, Tensor> arrays = merged_maxtext(factors);
  if (resolved_) require_same_order(factors, whole);
  adapter_.library != nullptr ? check_library_base(unfolded_weights(mappings_, weights_))
                              : check_base([&] { return flat.tree; });
  if (resolved_) record_choices(resolved_->model);
  for (Leaf& leaf : stored.weights) {
    if (const auto found = arrays.find(&source_of(leaf.tensor)); found != arrays.end())
      leaf.tensor = found->second;
  }
  if (!whole.empty() && plan) {
    Tree tree = flatten_layers(std::move(stored.weights), plan).tree;
    replace_weights(tree, whole);
    stored.weights = place_layers(std::move(tree), *plan, flat.layout.value_or(Layout::kUnscanned));
  }
  base_.tree = wrap_weights(std::move(stored.weights));
}

// An adapter that records no ordering was trained on this base, and so has the same.
void Merger::require_same_order(const FactorMap& factors, const Tree& whole) {
  BoundRecipe& model = resolved_.value().model;
  const ConversionRecord record = ConversionRecord::read(adapter_.checkpoint.provenance);
  const bool knows_base = adapter_.settings["base"]["ordered_sums"].is_true() && !options_.model.allow.base;
  if (adapter_.is_maxtexts() && knows_base) model.choose(recorded_forms(adapter_.checkpoint, model));
  const bool has_own_order =
      !adapter_.is_maxtexts() || std::ranges::any_of(model.hidden_choices(), [&](const auto& choice) {
        return record.choices.contains(choice.first);
      });
  if (!has_own_order) return;
  FactorMap changed = factors;
  for (const Leaf& leaf : whole) changed[join(leaf.path)];
  if (!options_.dry_run || options_.to) require_settled(changed, model);
  for (const auto& [choice, form] : model.hidden_choices()) {
    const auto own = record.choices.find(choice);
    if (!adapter_.is_maxtexts() || form.empty() || own == record.choices.end() || own->second == form)
      continue;
    throw advise(mismatch("the adapter has the {} ordering `{}`, and the model `{}`", printable(choice),
                          printable(own->second), printable(form)),
                 "", "merge it into the Hugging Face model, or merge the PEFT adapter that it was made from");
  }
}

// What follows the merge could not measure as well, since the weights have changed.
void Merger::record_choices(const BoundRecipe& model) {
  if (model.hidden_choices().empty() || !model.open_choices().empty()) return;
  base_.provenance.merge(
      ConversionRecord{.family = model.recipe().name, .choices = model.hidden_choices()}.write());
}

// Returns the factors by flat path, and leaves in `whole` the flat weights that are new.
FactorMap Merger::peft_in_maxtext(Peft& peft, const BoundRecipe& model, Tree& whole) {
  leave_out_unplaced(model.leave_out(peft.tensors(), Naming::kHuggingFace));
  Shapes shapes = shapes_of(mappings_);
  find_embedding(shapes);
  Changes changes = peft_changes(peft, shapes);
  Tensors replaced = replaced_weights(changes, shapes);
  for (const std::string& name : unquantized_) {
    if (const Mapping* rule = rule_of(name)) unquantized_.insert(rule->maxtext[0]);
  }
  if (unties_ && !replaced.contains(kHead)) replaced[kHead] = tied_head(changes.factors);
  if (is_tied_ && !unties_) replaced.erase(kHead);

  BoundRecipe changed = model;
  changed.set_config(config_);
  std::size_t placed = 0;
  for (const Mapping& mapping : plain_mappings(changed, true)) {
    const Tree parts = expected_hf({&mapping, 1}, DType::kFloat32);
    const auto is_replaced = [&](const Leaf& part) { return replaced.contains(part.path[0].text); };
    if (std::ranges::none_of(parts, is_replaced)) continue;
    if (const auto kept = std::ranges::find_if_not(parts, is_replaced); kept != parts.end()) {
      throw advise(
          invalid("the adapter replaces a part of {}, but not {}", mapping.maxtext[0], printable(kept->path)),
          "", "merge it into the Hugging Face model");
    }
    append(whole, to_maxtext({&mapping, 1}, replaced, std::nullopt).tree);
    placed += parts.size();
  }
  if (placed < replaced.size())
    throw invalid("the adapter replaces a weight for which the recipe has no rule");
  return map_all(mappings_, Naming::kHuggingFace, changes.factors);
}

// Returns MaxText's embedding as Hugging Face's head, with the head's factors merged if it has any.
Tensor Merger::tied_head(FactorMap& factors) {
  const Mapping& rule = *rule_of(embedding_);
  Tensor table = weight(rule.maxtext[0]);
  if (auto own = factors.extract(kHead)) {
    FactorMap as_embedding{{embedding_, own.mapped()}};
    table = merged_maxtext(map_all({&rule, 1}, Naming::kHuggingFace, as_embedding)).begin()->second;
  }
  return to_hf({&rule, 1}, {{rule.maxtext[0], table}}, dtype_.value_or(usual_dtype_), {}).tree[0].tensor;
}

std::map<const Source*, Tensor> Merger::merged_maxtext(const FactorMap& factors) {
  const auto changes = mapped(factors, [&](const auto& each) {
    return change_of(each.first, weight(each.first), each.second, weight(each.first).dtype());
  });
  return merged_kernels(changes);
}

}  // namespace tensorferry::lora
