#include "ops/diff/comparable.h"

#include <array>

#include "core/error.h"
#include "core/text.h"
#include "format/hf/config.h"
#include "format/hf/quantized.h"
#include "format/model_files.h"
#include "lora/adapter.h"
#include "lora/judge.h"
#include "weights/load.h"

namespace tensorferry {
namespace {

bool same_names(const Tree& a, const Tree& b) {
  const auto sorted = [](const Tree& tree) {
    std::vector<const Path*> paths;
    for (const Leaf& leaf : tree) paths.push_back(&leaf.path);
    std::ranges::sort(paths, [](const Path* x, const Path* y) { return *x < *y; });
    return paths;
  };
  return std::ranges::equal(sorted(a), sorted(b), [](const Path* x, const Path* y) { return *x == *y; });
}

// What a lossless change of layout keeps, and a MaxText model's weights alone do not hold.
bool has_optimizer(const Unwrapped& tree) {
  return std::ranges::any_of(tree.left_out, [](const LeftOut& leaf) {
    return leaf.reason == "optimizer state" && leaf.name.find('/') != std::string::npos;
  });
}

class Comparer {
 public:
  Comparer(Checkpoint a, Checkpoint b, const ModelOptions& options)
      : sides_{Side{std::move(a)}, Side{std::move(b)}}, options_(options) {
    for (Side& side : sides_) side.maxtext = unwrap_weights(side.checkpoint.tree);
  }

  Comparable run() && {
    auto& [a, b] = sides_;
    if (a.maxtext && b.maxtext) {
      flatten_both();
    } else if (a.maxtext || b.maxtext) {
      a.maxtext ? import_against(b, a) : import_against(a, b);
    } else {
      respell_both();
    }
    return {std::move(a.checkpoint.tree), std::move(b.checkpoint.tree), std::move(notes_)};
  }

 private:
  struct Side {
    Checkpoint checkpoint;
    std::optional<Unwrapped> maxtext;
  };

  void note_left_out(const Side& side, const std::vector<LeftOut>& left_out) {
    append(notes_, not_compared(left_out, side.checkpoint.location.shown()));
  }

  static void flatten(Side& side, Tree tree, const std::optional<LayerPlan>& known) {
    side.checkpoint.tree = flatten_layers(std::move(tree), known).tree;
  }

  void flatten_both() {
    std::optional<LayerPlan> known;
    for (Side& side : sides_) {
      if (auto resolved = model_if_known(side.checkpoint, options_); resolved && !known) {
        known = resolved->model.plan();
      }
    }
    const bool whole = has_optimizer(*sides_[0].maxtext) && has_optimizer(*sides_[1].maxtext) &&
                       sides_[0].maxtext->odd_wrapping == sides_[1].maxtext->odd_wrapping;
    for (Side& side : sides_) {
      if (!whole) note_left_out(side, side.maxtext->left_out);
      flatten(side, std::move(whole ? side.checkpoint.tree : side.maxtext->weights), known);
    }
    notes_.emplace_back("they are compared layer by layer");
  }

  // Its own config is the one that a Hugging Face model's tensors bear out.
  ResolvedModel model_of(const Side& side, const Side& other) const {
    if (!side.checkpoint.files.contains(kConfigFile)) return require_model(other.checkpoint, options_);
    return require_model(side.checkpoint, {.model = options_.model, .recipe = options_.recipe});
  }

  void import(Side& side, ResolvedModel& resolved) {
    Converted imported;
    try {
      import_weights(std::move(side.checkpoint.tree), resolved, std::nullopt, imported);
    } catch (const Error& error) {
      throw failure("compare", side.checkpoint.location, error);
    }
    side.checkpoint.tree = std::move(imported.tree);
    note_left_out(side, imported.left_out);
  }

  // In this direction a lossless conversion is bit for bit equal, and one that rounds shows by how much.
  void import_against(Side& hf, Side& maxtext) {
    if (hf.checkpoint.provenance.empty()) hf.checkpoint.provenance = maxtext.checkpoint.provenance;
    ResolvedModel resolved = model_of(hf, maxtext);
    BoundRecipe& model = resolved.model;
    BoundRecipe other = model;
    Converted sifted;
    sift_maxtext(std::move(*maxtext.maxtext), ConversionRecord::read(maxtext.checkpoint.provenance), other,
                 sifted);
    note_left_out(maxtext, sifted.left_out);
    flatten(maxtext, std::move(sifted.tree), other.plan());
    // The names then correct those choices that they show.
    const std::map<std::string, std::string> choices = other.choices();
    for (const Choice& choice : model.recipe().choices) model.choose(choice, choices.at(choice.name));
    model.scope().set("multimodal", other.scope().variable("multimodal", ""));
    import(hf, resolved);
    note_left_out(maxtext, cut_padding(other.mappings(), maxtext.checkpoint.tree));
    cut_padding(model.mappings(), hf.checkpoint.tree);
    notes_.emplace_back(
        "they are compared layer by layer, under MaxText's names and with its folded constants");
    append(notes_, other.messages(other.recipe().notes));
  }

  void respell_both() {
    auto& [a, b] = sides_;
    if (!a.checkpoint.files.contains(kConfigFile) || !b.checkpoint.files.contains(kConfigFile)) return;
    std::vector<ResolvedModel> models;
    for (Side& side : sides_) {
      const Location& file = side.checkpoint.files.at(kConfigFile);
      const Value config = parse_config(read_config(file), file.shown());
      if (auto resolved = model_if_known(side.checkpoint, {.recipe = options_.recipe})) {
        models.push_back(std::move(*resolved));
      }
      Dequantized dequantized = dequantize_tree(side.checkpoint.tree, quantization_of(config));
      append(notes_, std::move(dequantized.notes));
      side.checkpoint.tree = std::move(dequantized.tree);
      note_left_out(side, dequantized.left_out);
    }
    if (models.size() < 2 || models[0].model.recipe().name != models[1].model.recipe().name) return;
    for (std::size_t i = 0; i < 2; ++i) {
      models[i].model.bind_tensors(sides_.at(i).checkpoint.tree);
      models[i].model.detect_choices();
    }
    // Names that differ under one spelling are a difference to report.
    if (same_names(a.checkpoint.tree, b.checkpoint.tree) ||
        models[0].model.choices() == models[1].model.choices())
      return;
    import(a, models[0]);
    import(b, models[1]);
    notes_.emplace_back("their names are spelled differently, so they are compared under MaxText's");
  }

  std::array<Side, 2> sides_;
  const ModelOptions& options_;
  std::vector<std::string> notes_;
};

}  // namespace

std::vector<std::string> not_compared(const std::vector<LeftOut>& left_out, const std::string& side) {
  std::map<std::string, std::vector<std::string>> by_reason;
  for (const LeftOut& leaf : left_out) by_reason[leaf.reason].push_back(leaf.name);
  std::vector<std::string> notes;
  notes.reserve(by_reason.size());
  for (const auto& [reason, names] : by_reason)
    notes.push_back(
        fmt::format("not compared{}: {} ({})", side.empty() ? "" : ", in " + side, listed(names, 1), reason));
  return notes;
}

Comparable make_comparable(Checkpoint a, Checkpoint b, const ModelOptions& model) {
  const auto has_adapter = [](const Checkpoint& side) {
    return lora::content_of(side) != lora::Content::kNoAdapter;
  };
  Comparable settings = has_adapter(a) && has_adapter(b) ? lora::align(a, b, model) : Comparable();
  const bool stays = same_names(a.tree, b.tree) || lora::is_peft(a) || lora::is_peft(b);
  Comparable result = stays ? Comparable{std::move(a.tree), std::move(b.tree)}
                            : Comparer(std::move(a), std::move(b), model).run();
  append(result.a, std::move(settings.a));
  append(result.b, std::move(settings.b));
  append(result.notes, std::move(settings.notes));
  return result;
}

}  // namespace tensorferry
