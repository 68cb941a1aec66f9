#include "tensorferry/diff.h"

#include <algorithm>

#include "core/error.h"
#include "core/stop.h"
#include "core/text.h"
#include "engine/compare.h"
#include "engine/run.h"
#include "format/any/open.h"
#include "format/orbax/folders.h"
#include "format/orbax/reader.h"
#include "match/match.h"
#include "ops/diff/comparable.h"
#include "weights/by_layer.h"

namespace tensorferry {
namespace {

std::string describe(const Leaf& leaf) {
  if (leaf.tensor) return format_type(leaf.tensor.dtype(), leaf.tensor.shape());
  return leaf.kind == Leaf::Kind::kString ? fmt::format("\"{}\"", printable(leaf.text.substr(0, 60)))
                                          : kind_name(leaf.kind);
}

std::size_t count_steps(const Location& where) {
  return where.is_folder() ? orbax::list_steps(orbax::run_in(where)).finished.size() : 0;
}

// --step picks from a run. Beside a run, a checkpoint that has no steps to pick from is taken as it is, and
// so is a conversion's one step 0.
Checkpoint open_side(const Location& where, const Location& other, Selection selection) {
  selection.any_item = !holds_safetensors(other);
  if (holds_safetensors(where) && selection.any_item) return open_checkpoint(where);
  if (selection.step && count_steps(other) > 0 && count_steps(where) <= 1) {
    Checkpoint only = open_checkpoint(where, {{}, selection.item, selection.any_item});
    if (count_steps(where) == 0 || only.step == 0) return only;
  }
  return open_checkpoint(where, selection);
}

// Adds the other trees that both steps have, with the item's name in front of their paths.
void add_other_items(const Checkpoint& a, const Checkpoint& b, const ModelOptions& model, Comparable& trees) {
  const auto is_shared = [&](const std::string& item) {
    return a.is_whole_step && b.is_whole_step && item != a.item && item != b.item &&
           orbax::is_item(a.step_folder / item) && orbax::is_item(b.step_folder / item);
  };
  for (const std::string& item : a.other_items) {
    if (!is_shared(item)) continue;
    Comparable more = make_comparable(
        {.location = a.step_folder / item, .tree = orbax::tree_under_name(a, item), .files = a.files},
        {.location = b.step_folder / item, .tree = orbax::tree_under_name(b, item)}, model);
    append(trees.a, std::move(more.a));
    append(trees.b, std::move(more.b));
    std::erase_if(more.notes,
                  [&](const std::string& note) { return std::ranges::count(trees.notes, note) > 0; });
    append(trees.notes, std::move(more.notes));
  }
  for (const Checkpoint* side : {&a, &b}) {
    std::vector<std::string> rest = side->other_items;
    std::erase_if(rest, is_shared);
    if (side->is_whole_step && !rest.empty())
      trees.notes.push_back("other items of this step, which are not compared: " + listed(rest));
  }
}

// `layers` has the layer of each pair of tensors, if it counts in one.
std::vector<LayerDifference> layer_differences(const std::vector<std::optional<std::int64_t>>& layers,
                                               const std::vector<InnerProducts>& products) {
  std::map<std::int64_t, InnerProducts> sums;
  for (std::size_t i = 0; i < layers.size(); ++i) {
    if (const std::optional<std::int64_t>& layer = layers[i]) sums[*layer] += products[i];
  }
  return mapped(sums, [](const auto& sum) {
    return LayerDifference{sum.first, sum.second.relative_l2(), sum.second.cosine()};
  });
}

}  // namespace

DiffReport diff(const std::string& a, const std::string& b, const DiffOptions& options) {
  if (!(options.atol.value_or(0) >= 0 && options.rtol.value_or(0) >= 0))
    throw invalid("a tolerance is a number, and not negative");
  const StopScope stop(options.resources.cancel);
  Checkpoint first = open_side(locate(a), locate(b), options.selection);
  Checkpoint second = open_side(locate(b), locate(a), options.selection);
  DiffReport report{.a = first.location.path, .b = second.location.path, .notes = first.notes};
  append(report.notes, second.notes);
  if (first.format != Checkpoint::Format::kOrbax) adopt_keys(first.tree, second.tree);
  if (second.format != Checkpoint::Format::kOrbax) adopt_keys(second.tree, first.tree);
  Comparable trees = make_comparable(first, second, options.model);
  add_other_items(first, second, options.model, trees);
  append(report.notes, trees.notes);

  Match pairs = match(trees.a, trees.b);
  for (const std::size_t i : pairs.surplus) report.only_in_a.push_back(join(trees.a[i].path));
  for (const std::size_t i : pairs.missing) report.only_in_b.push_back(join(trees.b[i].path));
  append(pairs.matched, pairs.misshapen);
  report.compared = std::ssize(pairs.matched);

  std::vector<Tensor> tensors;
  std::vector<Difference> results;
  std::vector<std::optional<std::int64_t>> layers;
  for (const Match::Pair& pair : pairs.matched) {
    const Leaf& left = trees.a[pair.found];
    const Leaf& right = trees.b[pair.expected];
    const auto contrast = [&] { return describe(left) + " against " + describe(right); };
    if (left.tensor && right.tensor && left.tensor.shape() == right.tensor.shape()) {
      const bool types_differ = left.tensor.dtype() != right.tensor.dtype() && !options.atol && !options.rtol;
      results.push_back({join(left.path), types_differ ? contrast() : "", 0, volume(left.tensor.shape())});
      tensors.insert(tensors.end(), {left.tensor, right.tensor});
      layers.push_back(is_layer_weight(left) ? decoder_layer_of(left.path) : std::nullopt);
    } else if (left.tensor || left.kind != right.kind || left.text != right.text) {
      report.differing.push_back({join(left.path), contrast()});
    }
  }

  append(report.notes, survey(tensors));
  report.layers = layer_differences(layers, compare_values(std::move(tensors), options, results));
  std::ranges::stable_sort(results, std::greater<>(), &Difference::max_abs);
  for (Difference& result : results) {
    report.max_abs = std::max(report.max_abs, result.max_abs);
    if (result.reason.empty() && result.values > 0) result.reason = "values";
    if (!result.reason.empty()) report.differing.push_back(std::move(result));
  }
  report.equal = report.differing.empty() && report.only_in_a.empty() && report.only_in_b.empty();
  return report;
}

}  // namespace tensorferry
