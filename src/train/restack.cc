#include "train/restack.h"

#include <algorithm>
#include <unordered_map>

#include "core/error.h"
#include "core/model_limits.h"
#include "maxtext/layers.h"
#include "maxtext/patterns.h"
#include "view/lower.h"
#include "view/views.h"
#include "weights/resolve.h"

namespace tensorferry {
namespace {

// This exceeds the layers that a stack may hold, so it is never mistaken for their number.
constexpr std::int64_t kStandInSize = kMaxLayers + 1;

Restacked describe(const Leaf& leaf, const std::unordered_map<const Source*, std::size_t>& inputs) {
  const Shape& shape = leaf.tensor.shape();
  Transfers transfers;
  lower(leaf.tensor, whole(shape), shape, 0, transfers);
  std::ranges::sort(transfers, {}, [](const Transfer& transfer) { return transfer.walk.to; });
  Restacked result{leaf.path, shape, {}, transfers.front().walk.hull(), Shape(shape.size(), -1)};
  for (const Transfer& transfer : transfers) result.inputs.push_back(inputs.at(transfer.source));
  const Shape strides = strides_of(shape, size_of(leaf.tensor.dtype()));
  for (const Walk::Loop& loop : transfers.front().walk.loops) {
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] > 1 && strides[axis] == loop.to) result.axes[axis] = loop.axis;
    }
  }
  return result;
}

}  // namespace

std::vector<Restacked> restack(Tree tree, const RestackOptions& options) {
  std::unordered_map<const Source*, std::size_t> inputs;
  std::vector<Shape> shapes;
  for (Leaf& leaf : tree) {
    // An empty array has no transfers that would reveal its axes, so a non-empty one stands in for it.
    Shape shape = shapes.emplace_back(leaf.tensor.shape());
    std::ranges::replace(shape, 0, kStandInSize);
    leaf.tensor = zeros(leaf.tensor.dtype(), shape);
    inputs.emplace(&source_of(leaf.tensor), inputs.size());
    // Under this key every leaf counts as a variable, which is stacked on axis 0.
    if (options.is_cache) leaf.path.insert(leaf.path.begin(), {"cache"});
  }
  std::optional<LayerPlan> known = plan_of(model_if_known({}, options.model));
  const SharedPattern groups = pattern_named("groups");
  const std::int64_t dense_layers =
      options.dense_layers == 0 && known && known->pattern == groups ? known->leading : options.dense_layers;
  if (options.is_cache) known = uniform_plan(0);

  FlatTree flat = flatten_layers(std::move(tree), known);
  if (!flat.layout) throw invalid("the tree has no `decoder` with layers");
  if (!flat.plan && options.layout == Layout::kScanned) {
    throw advise(invalid("the tree does not tell how this model arranges its layers"), {},
                 "pass config or model");
  }
  if (options.is_cache && flat.plan) {
    const bool has_groups = options.layout == Layout::kUnscanned && dense_layers > 0;
    flat.plan =
        has_groups ? LayerPlan{groups, flat.plan->layers, 0, dense_layers} : uniform_plan(flat.plan->layers);
  }
  std::vector<Restacked> results;
  for (Leaf& leaf : flat.plan ? place_layers(std::move(flat.tree), *flat.plan, options.layout) : flat.tree) {
    if (options.is_cache) leaf.path.erase(leaf.path.begin());
    Restacked& result = results.emplace_back(describe(leaf, inputs));
    const Shape& input = shapes[result.inputs.front()];
    for (std::size_t axis = 0; axis < result.axes.size(); ++axis) {
      if (result.axes[axis] >= 0 && input[result.axes[axis]] == 0) result.shape[axis] = 0;
    }
  }
  return results;
}

}  // namespace tensorferry
