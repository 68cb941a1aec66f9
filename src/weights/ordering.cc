#include "weights/ordering.h"

#include <algorithm>
#include <cmath>

#include "core/text.h"
#include "engine/fill.h"
#include "view/views.h"
#include "weights/export.h"

namespace tensorferry {
namespace {

constexpr std::size_t kMostSampledTensors = 8;
constexpr std::int64_t kMostSampledValues = 1 << 17;

BoundRecipe with_forms(BoundRecipe model, const Forms& forms) {
  model.choose(forms);
  return model;
}

// Returns the first rows of each tensor.
std::vector<std::vector<float>> leading_values(const Tree& tree, Resources resources) {
  Tree upcast = tree;
  std::vector<std::vector<float>> values(tree.size());
  std::vector<Request> requests;
  for (std::size_t i = 0; i < tree.size(); ++i) {
    upcast[i].tensor = cast(tree[i].tensor, DType::kFloat32);
    Shape shape = tree[i].tensor.shape();
    shape[0] = std::clamp<std::int64_t>(kMostSampledValues * shape[0] / volume(shape), 1, shape[0]);
    values[i].resize(volume(shape));
    requests.push_back({&upcast[i], whole(shape), std::as_writable_bytes(std::span(values[i]))});
  }
  resources.progress = {};
  fill(requests, resources);
  return values;
}

// Returns the cosine between `own` and `a - b`. It is 0.7 for a copy of `a`, -0.7 for one of `b`, and noise
// of the size 1 / sqrt(values) for weights that are related to neither.
double leaning(std::span<const float> own, std::span<const float> a, std::span<const float> b) {
  double product = 0;
  double own_squares = 0;
  double gap_squares = 0;
  for (std::size_t i = 0; i < own.size(); ++i) {
    const double gap = double{a[i]} - b[i];
    product += own[i] * gap;
    own_squares += double{own[i]} * own[i];
    gap_squares += gap * gap;
  }
  return own_squares * gap_squares == 0 ? 0 : product / std::sqrt(own_squares * gap_squares);
}

// Returns whether the weights of `paths` in `own` clearly resemble those in `a`, and not those in `b`.
bool resembles(const Tree& own, const Tree& a, const Tree& b, const std::vector<std::string>& paths,
               const Resources& resources) {
  Tree samples;
  const std::size_t count = std::min(paths.size(), kMostSampledTensors);
  for (std::size_t i = 0; i < count; ++i) {
    const Path path = parse_path(paths[i * (paths.size() - 1) / std::max<std::size_t>(count - 1, 1)]);
    for (const Tree* tree : {&own, &a, &b}) {
      const auto leaf = std::ranges::find(*tree, path, &Leaf::path);
      if (leaf == tree->end()) return false;
      samples.push_back(*leaf);
      if (leaf->tensor.shape() != samples[3 * i].tensor.shape()) return false;
    }
  }
  const std::vector<std::vector<float>> values = leading_values(samples, resources);
  const auto threshold = [](std::size_t size) {
    return std::max(0.1, 6 / std::sqrt(static_cast<double>(size)));
  };
  double sum = 0;
  std::size_t size = 0;
  for (std::size_t i = 0; i < values.size(); i += 3) {
    const double cosine = leaning(values[i], values[i + 1], values[i + 2]);
    if (cosine < -threshold(values[i].size())) return false;
    sum += std::isnan(cosine) ? 0 : cosine;
    size += values[i].size();
  }
  return count > 0 && sum / static_cast<double>(count) >= threshold(size);
}

Forms measured_forms(const ModelWeights& weights, const Checkpoint& original, const Resources& resources) {
  ResolvedModel described = weights;
  described.model = BoundRecipe(weights.model.shared_recipe(), weights.model.config());
  const auto theirs = probe([&] { return load_weights(original, described); });
  if (!theirs || !theirs->fit.ok() || !theirs->model.open_choices().empty()) return {};
  const Tree flat = in_flat_form(*theirs, std::nullopt).tree;
  const std::set<std::string> paths = unsettled_paths(weights.model);
  Forms forms;
  for (const Choice* choice : weights.model.open_choices()) {
    const std::vector<Tree> candidates = mapped(choice->forms, [&](const Choice::Form& form) {
      return reordered(flat, theirs->model, {{choice->name, form.name}});
    });
    for (std::size_t i = 0; i < candidates.size(); ++i) {
      const auto is_beaten = [&](const Tree& other) {
        return &other == &candidates[i] ||
               resembles(weights.found.tree, candidates[i], other, {paths.begin(), paths.end()}, resources);
      };
      if (forms.contains(choice->name) || !std::ranges::all_of(candidates, is_beaten)) continue;
      forms[choice->name] = choice->forms[i].name;
    }
  }
  return forms;
}

}  // namespace

std::vector<Mapping> mappings_apart(std::span<const Mapping> mappings, std::span<const Mapping> others) {
  std::set<std::pair<const Rule*, std::string>> shared;
  for (const Mapping& other : others) shared.emplace(other.rule, other.maxtext[0]);
  std::vector<Mapping> apart;
  for (const Mapping& mapping : mappings) {
    if (shared.contains({mapping.rule, mapping.maxtext[0]})) continue;
    Mapping& plain = apart.emplace_back(mapping);
    plain.scale = 1;
    plain.offset = 0;
    plain.padded = 0;
  }
  return apart;
}

std::set<std::string> unsettled_paths(const BoundRecipe& model) {
  std::set<std::string> paths;
  for (const Choice* choice : model.open_choices()) {
    for (const Choice::Form& form : choice->forms) {
      for (const Mapping& mapping :
           mappings_apart(model.mappings(), with_forms(model, {{choice->name, form.name}}).mappings()))
        paths.insert(mapping.maxtext.begin(), mapping.maxtext.end());
    }
  }
  return paths;
}

Tree reordered(Tree flat, const BoundRecipe& model, const Forms& forms) {
  const auto by_name = [](const Tree& tree) {
    Tensors tensors;
    for (const Leaf& leaf : tree) tensors.emplace(join(leaf.path), leaf.tensor);
    return tensors;
  };
  const std::vector<Mapping> before = model.mappings();
  const std::vector<Mapping> after = with_forms(model, forms).mappings();
  const Tree neutral = to_hf(mappings_apart(before, after), by_name(flat), std::nullopt, {}).tree;
  const Tensors moved =
      by_name(to_maxtext(mappings_apart(after, before), by_name(neutral), std::nullopt).tree);
  for (Leaf& leaf : flat) {
    if (const auto found = moved.find(join(leaf.path)); found != moved.end()) leaf.tensor = found->second;
  }
  return flat;
}

Forms recorded_forms(const Checkpoint& checkpoint, const BoundRecipe& model) {
  const ConversionRecord record = ConversionRecord::read(checkpoint.provenance);
  Forms forms;
  for (const Choice* choice : model.open_choices()) {
    if (record.family == model.recipe().name && record.choices.contains(choice->name))
      forms[choice->name] = record.choices.at(choice->name);
  }
  return forms;
}

void settle_choices(ModelWeights& weights, const Checkpoint* original, const Resources& resources) {
  BoundRecipe& model = weights.model;
  const auto take = [&](const Forms& forms, std::string_view how, const Checkpoint& source) {
    for (const auto& [choice, form] : forms) {
      weights.findings.notes.push_back(fmt::format("the {} ordering is `{}`, as {} {}", printable(choice),
                                                   printable(form), how, source.location.shown()));
    }
    model.choose(forms);
    return model.open_choices().empty();
  };
  if (model.open_choices().empty()) return;
  if (original != nullptr &&
      take(measured_forms(weights, *original, resources), "measured against", *original))
    return;
  const std::optional<Checkpoint> named = named_checkpoint(weights.config_path);
  if (named && !take(measured_forms(weights, *named, resources), "measured against", *named))
    take(recorded_forms(*named, model), "recorded in", *named);
}

void require_resemblance(const ModelWeights& weights, const Checkpoint* original,
                         const Resources& resources) {
  const Forms named = weights.model.hidden_choices();
  if (named.empty()) return;
  const std::optional<Checkpoint> other =
      original != nullptr ? *original : named_checkpoint(weights.config_path);
  if (!other) return;
  ModelWeights unnamed = weights;
  unnamed.model = BoundRecipe(weights.model.shared_recipe(), weights.model.config());
  unnamed.model.set_maxtext_source(false, false);
  for (const auto& [choice, form] : measured_forms(unnamed, *other, resources)) {
    if (form == named.at(choice)) continue;
    throw advise(
        mismatch("--model gives the {} ordering `{}`, but the weights resemble those of {} under `{}`",
                 printable(choice), printable(named.at(choice)), other->location.shown(), printable(form)),
        {},
        "leave --model out, or, if the run really computed with the wrong ordering, add --allow mismatch");
  }
}

}  // namespace tensorferry
