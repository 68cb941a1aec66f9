#include "ops/diff/comparable.h"

#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/text.h"
#include "format/hf/quantized.h"
#include "format/hf/wrappers.h"
#include "lora/adapter.h"
#include "maxtext/paths.h"
#include "maxtext/predictions.h"
#include "weights/by_layer.h"
#include "weights/ordering.h"

namespace tensorferry {
namespace {

bool same_names(const Tree& a, const Tree& b) {
  const Match pairs = match(a, b);
  return pairs.missing.empty() && pairs.surplus.empty();
}

// Returns whether the tree has an optimizer or other arrays, such as averaged weights, beside its model.
bool is_state(const Tree& tree) {
  const std::vector<Use> uses = classify(tree);
  return has_optimizer(tree) || std::ranges::any_of(tree, [&](const Leaf& leaf) {
           return uses[&leaf - tree.data()] == Use::kOther && leaf.tensor && leaf.tensor.rank() > 0 &&
                  role_of(leaf) == Role::kParameter;
         });
}

// Returns the hidden choices of `a` for which `b` records another form. The same bits are then another model.
Forms other_ordering(const Checkpoint& a, const Checkpoint& b) {
  const Forms ours = ConversionRecord::read(a.provenance).choices;
  const Forms theirs = ConversionRecord::read(b.provenance).choices;
  const std::optional<ResolvedModel> resolved = ours == theirs ? std::nullopt : model_if_known(b, {});
  Forms forms;
  for (const auto& [choice, unused] : resolved ? resolved->model.hidden_choices() : Forms()) {
    if (ours.contains(choice) && theirs.contains(choice) && ours.at(choice) != theirs.at(choice))
      forms[choice] = ours.at(choice);
  }
  return forms;
}

// Trees that share their names keep them, but for the keys of MaxText's layers.
Comparable under_own_names(Checkpoint a, Checkpoint b, const ModelOptions& options) {
  if (!layout_of(a.tree)) return {std::move(a.tree), std::move(b.tree)};
  const std::optional<ResolvedModel> resolved =
      model_if_known(a.files.contains(kConfigFile) ? a : b, options);
  std::optional<Tree> first = layer_by_layer(a.tree, resolved);
  std::optional<Tree> second = layer_by_layer(b.tree, resolved);
  if (first && second) return {std::move(*first), std::move(*second)};
  return {std::move(a.tree), std::move(b.tree)};
}

class Comparer {
 public:
  Comparer(Checkpoint a, Checkpoint b, const ModelOptions& options)
      : sides_{std::move(a), std::move(b)}, options_(options) {}

  Comparable run() && {
    auto& [a, b] = sides_;
    const bool is_first_maxtext = holds_maxtext_model(a.tree);
    if (is_first_maxtext != holds_maxtext_model(b.tree)) {
      is_first_maxtext ? import_against(b, a) : import_against(a, b);
    } else if (is_first_maxtext || (layout_of(a.tree) && layout_of(b.tree))) {
      flatten_both();
    } else if (library_of(a.tree) != nullptr) {
      rename_for_library(a, b);
    } else if (library_of(b.tree) != nullptr) {
      rename_for_library(b, a);
    } else {
      respell_both();
    }
    return {std::move(a.tree), std::move(b.tree), std::move(notes_)};
  }

 private:
  void note_left_out(const Checkpoint& side, const std::vector<LeftOut>& left_out) {
    append(notes_, not_compared(left_out, side.location.shown()));
  }

  // Two training states are compared in full, and so are trees of several models or of an optimizer alone.
  void flatten_both() {
    std::optional<LayerPlan> known;
    std::array<std::optional<Unwrapped>, 2> models;
    for (std::size_t i = 0; i < 2; ++i) {
      if (const auto plan = plan_of(model_if_known(sides_.at(i), options_)); !known) known = plan;
      models.at(i) = probe([&] { return unwrap_weights(sides_.at(i).tree); });
    }
    const auto& [first, second] = models;
    const bool is_whole =
        !first || !second ||
        (is_state(sides_[0].tree) && is_state(sides_[1].tree) &&
         first->odd_wrapping == second->odd_wrapping && other_ordering(sides_[0], sides_[1]).empty());
    const Checkpoint stored = sides_[1];
    for (std::size_t i = 0; i < 2; ++i) {
      Checkpoint& side = sides_.at(i);
      if (const std::optional<Unwrapped>& model = models.at(i); model && !is_whole) {
        note_left_out(side, model->left_out);
        side.tree = model->weights;
      }
      side.tree = flatten_layers(std::move(side.tree), known).tree;
    }
    if (const Forms forms = other_ordering(sides_[0], sides_[1]); !forms.empty() && !is_whole)
      reorder_second(stored, forms);
    notes_.emplace_back("they are compared layer by layer");
  }

  void reorder_second(const Checkpoint& stored, const Forms& forms) {
    trying_to("compare", stored.location, [&] {
      const auto weights = load_weights(stored, require_model(stored, {}));
      require_fit(*weights, {});
      sides_[1].tree = reordered(std::move(sides_[1].tree), weights->model, forms);
    });
    for (const auto& [choice, form] : forms)
      notes_.push_back(fmt::format("their {} orderings differ, so both are compared as `{}`",
                                   printable(choice), printable(form)));
  }

  // Converts a side with Hugging Face's names to MaxText's flat form.
  std::shared_ptr<const ModelWeights> import(Checkpoint& side, ResolvedModel resolved,
                                             const LoadOptions& how) try {
    auto weights = load_weights(side, std::move(resolved), how);
    side.tree = flat_weights(*weights, std::nullopt, {}).tree;
    note_left_out(side, weights->findings.left_out);
    return weights;
  } catch (const Error& error) {
    throw failure("compare", side.location, error);
  }

  // In this direction a lossless conversion is bit for bit equal, and one that rounds shows by how much.
  void import_against(Checkpoint& hf, Checkpoint& maxtext) {
    if (hf.provenance.empty()) hf.provenance = maxtext.provenance;
    // A Hugging Face model's tensors match its own config, so that config is preferred.
    const ResolvedModel resolved =
        hf.files.contains(kConfigFile)
            ? require_model(hf, {.model = options_.model, .recipe = options_.recipe})
            : require_model(maxtext, options_);
    ResolvedModel described = resolved;
    described.config_path = options_.config;
    const auto theirs = load_weights(maxtext, described, {.measures = true, .original = &hf});
    if (!theirs->model.open_choices().empty())
      throw failure("compare", maxtext.location, theirs->model.unsettled());
    for (const std::string& note : theirs->findings.notes) {
      if (theirs->record.family.empty()) notes_.push_back(note);
    }
    maxtext.tree = theirs->found.tree;
    note_left_out(maxtext, theirs->findings.left_out);
    const BoundRecipe& model = theirs->model;
    const auto ours = import(hf, resolved,
                             {.multimodal = model.is_multimodal(),
                              .dtype = precision_of(maxtext.tree),
                              .choices = model.choices()});
    note_left_out(hf, leave_out_predictions(hf.tree, maxtext.tree));
    note_left_out(maxtext, leave_out_predictions(maxtext.tree, hf.tree));
    note_left_out(maxtext, cut_padding(theirs->mappings, maxtext.tree));
    cut_padding(ours->mappings, hf.tree);
    notes_.emplace_back(
        "they are compared layer by layer, under MaxText's names and with its folded constants");
    append(notes_, model.notes());
  }

  // A library folds no constants, so under its names a lossless conversion in either direction is bit for bit
  // equal. Two forms of one library need no config.
  void rename_for_library(Checkpoint& first, Checkpoint& second) {
    std::optional<LibraryTree> ours = probe([&] { return unwrap_library(first.tree); });
    std::optional<LibraryTree> theirs = probe([&] { return unwrap_library(second.tree); });
    if (!ours || (is_state(first.tree) && is_state(second.tree))) return;
    const Library& library = *ours->library;
    if (theirs && theirs->library == &library) {
      note_left_out(second, theirs->left_out);
      second.tree = std::move(theirs->weights);
      append(second.tree, std::move(theirs->factors));
    } else {
      const Checkpoint& described = second.files.contains(kConfigFile) ? second : first;
      if (!theirs && !model_if_known(described, options_)) return;
      trying_to("compare", second.location, [&] {
        const bool has_tower = ours->has_tower() && (!theirs || theirs->has_tower());
        const auto weights = load_weights(second, require_model(described, options_),
                                          {.multimodal = has_tower, .dtype = precision_of(ours->weights)});
        Converted renamed = export_library(*weights, library, std::nullopt, {}, ours->weights);
        note_left_out(second, renamed.left_out);
        second.tree = std::move(renamed.tree);
      });
    }
    note_left_out(first, ours->left_out);
    first.tree = std::move(ours->weights);
    append(first.tree, std::move(ours->factors));
    notes_.push_back(fmt::format("they are compared layer by layer, under {}'s names", library.title));
  }

  void respell_both() {
    auto& [a, b] = sides_;
    if (!a.files.contains(kConfigFile) || !b.files.contains(kConfigFile)) return;
    const std::array precisions{precision_of(b.tree), precision_of(a.tree)};
    std::vector<std::shared_ptr<const ModelWeights>> models;
    for (std::size_t i = 0; i < 2; ++i) {
      Checkpoint& side = sides_.at(i);
      Findings found = remove_wrappers(side.tree, false);
      found.add(dequantize_tree(side.tree, own_quantization(side, load_config(side.files.at(kConfigFile))),
                                precisions.at(i)));
      append(notes_, found.notes);
      note_left_out(side, found.left_out);
      if (auto resolved = model_if_known(side, {.recipe = options_.recipe}))
        models.push_back(load_weights(side, std::move(*resolved), {.keeps_all = true}));
    }
    // Names that differ under one spelling are a difference to report.
    if (models.size() < 2 || models[0]->model.recipe().name != models[1]->model.recipe().name ||
        same_names(a.tree, b.tree) || models[0]->model.choices() == models[1]->model.choices())
      return;
    import(a, *models[0], {});
    import(b, *models[1], {});
    notes_.emplace_back("their names are spelled differently, so they are compared under MaxText's");
  }

  std::array<Checkpoint, 2> sides_;
  const ModelOptions& options_;
  std::vector<std::string> notes_;
};

}  // namespace

Comparable make_comparable(Checkpoint a, Checkpoint b, const ModelOptions& model) {
  const auto has_adapter = [](const Checkpoint& side) {
    return lora::content_of(side) != lora::Content::kNoAdapter;
  };
  Comparable settings = has_adapter(a) && has_adapter(b) ? align_adapters(a, b, model) : Comparable();
  const Forms forms =
      holds_maxtext_model(a.tree) && holds_maxtext_model(b.tree) ? other_ordering(a, b) : Forms();
  const bool are_adapters = has_adapter(a) || has_adapter(b);
  for (const auto& [choice, form] : are_adapters ? forms : Forms()) {
    settings.a.push_back({{{choice}}, {}, Leaf::Kind::kString, form});
    settings.b.push_back(
        {{{choice}}, {}, Leaf::Kind::kString, ConversionRecord::read(b.provenance).choices.at(choice)});
  }
  if (are_adapters && !forms.empty()) b.provenance.clear();
  const bool stays =
      (same_names(a.tree, b.tree) && (forms.empty() || are_adapters)) || lora::is_peft(a) || lora::is_peft(b);
  Comparable result = stays ? under_own_names(std::move(a), std::move(b), model)
                            : Comparer(std::move(a), std::move(b), model).run();
  append(result.a, std::move(settings.a));
  append(result.b, std::move(settings.b));
  append(result.notes, std::move(settings.notes));
  return result;
}

}  // namespace tensorferry
