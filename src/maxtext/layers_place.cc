// place_layers(): sends each layer of the flat form to its site, and stacks those that share one.
#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "maxtext/layers.h"
#include "maxtext/paths.h"
#include "maxtext/schemes.h"
#include "view/views.h"

namespace tensorferry {
namespace {

using Holds = Site::Holds;

// The layers that a site holds: `blocks` times `positions` of them, from `first` on.
struct LayerRange {
  std::int64_t first = 0;
  std::int64_t blocks = 0;
  std::int64_t positions = 1;
  std::int64_t stride = 1;  // layers from one block to the next

  [[nodiscard]] std::int64_t size(Coordinate which) const {
    return which == Coordinate::kBlock ? blocks : positions;
  }
  [[nodiscard]] std::int64_t index(Coordinate which, std::int64_t layer) const {
    return which == Coordinate::kBlock ? (layer - first) / stride : (layer - first) % stride;
  }
  [[nodiscard]] bool holds(std::int64_t layer) const {
    return layer >= first && index(Coordinate::kBlock, layer) < blocks &&
           index(Coordinate::kPosition, layer) < positions;
  }
};

LayerRange range_of(const Site& site, const LayerPlan& plan) {
  if (site.holds == Holds::kAll) return {0, plan.layers};
  if (site.holds == Holds::kDense) return {0, std::min(plan.dense_layers, plan.layers)};
  if (site.holds == Holds::kMoe) return {plan.dense_layers, plan.layers - plan.dense_layers};
  const std::int64_t cycle = plan.cycle;
  if (cycle < 1) {
    throw advise(invalid("nothing tells how many layers there are in one block"), "",
                 "pass --model or --config");
  }
  const std::int64_t blocks = plan.layers / cycle;
  if (site.holds == Holds::kBlocks) return {0, blocks, cycle, cycle};
  if (site.holds == Holds::kLocal) return {0, blocks, cycle - 1, cycle};
  if (site.holds == Holds::kGlobal) return {cycle - 1, blocks, 1, cycle};
  return {blocks * cycle, 1, plan.layers % cycle, cycle};
}

// One leaf of the result, and the flat leaves that it is made of.
struct Stack {
  Path path;
  const Site* site = nullptr;
  std::map<std::int64_t, const Leaf*> layers;
};

std::string type_of(const Leaf& leaf) {
  return leaf.tensor ? format_type(leaf.tensor.dtype(), leaf.tensor.shape()) : "no tensor";
}

void require_alike(const Stack& stack, std::int64_t wanted) {
  const auto fail = [&](const std::string& problem) {
    return advise(mismatch("cannot stack {}: {}", printable(stack.path), problem),
                  "the layers are not all alike, or they repeat in another pattern",
                  "pass --model or --config to say which model it is, or keep it --layout unscanned");
  };
  const auto& [first_layer, first] = *stack.layers.begin();
  if (std::ssize(stack.layers) != wanted) {
    throw fail(fmt::format("only {} of its {} layers have it, the first being layer {}", stack.layers.size(),
                           wanted, first_layer));
  }
  for (const auto& [layer, leaf] : stack.layers) {
    if (type_of(*leaf) == type_of(*first) && leaf->text == first->text) continue;
    throw fail(fmt::format("layer {} has {}, but layer {} has {}", first_layer, type_of(*first), layer,
                           type_of(*leaf)));
  }
}

Shape layer_axes(const Site& site, const LayerPlan& plan) {
  Shape sizes;
  for (const Coordinate which : site.stacks) sizes.push_back(range_of(site, plan).size(which));
  return sizes;
}

Leaf build(Stack& stacked, const Shape& sizes) {
  require_alike(stacked, volume(sizes));
  const Leaf& first = *stacked.layers.begin()->second;
  if (!first.tensor || sizes.empty()) return {std::move(stacked.path), first.tensor, first.kind, first.text};

  auto parts = mapped(stacked.layers, [](const auto& layer) { return layer.second->tensor; });
  const int axis = role_of(first) == Role::kParameter ? 1 : 0;
  for (auto size = sizes.rbegin(); size != sizes.rend(); ++size) {
    std::vector<Tensor> coarser;
    for (auto part = parts.begin(); part != parts.end(); part += *size)
      coarser.push_back(stack({part, part + *size}, std::min(axis, part->rank())));
    parts = std::move(coarser);
  }
  const Leaf::Kind kind = first.kind == Leaf::Kind::kScalar ? Leaf::Kind::kArray : first.kind;
  return {std::move(stacked.path), parts.front(), kind, first.text};
}

Path placed_path(const Path& flat, const Address& address, const Site& site, const LayerRange& range) {
  const Path keys = spell(site.keys, site.number ? range.index(*site.number, address.number) : 0);
  Path path = readdress(flat, address, keys);
  if (address.end < flat.size() && !site.shares(flat[address.end].text))
    path[address.begin + keys.size()].text += site.suffix;
  return path;
}

// Most models with plain blocks have no place for a remainder.
void require_scannable(const std::set<std::string_view>& keys, const LayerPlan& plan) {
  const Marker* marker = find_marker(keys);
  if (marker == nullptr || !marker->whole_blocks || plan.cycle < 1 || plan.layers % plan.cycle == 0) return;
  throw advise(invalid("MaxText scans this model only in whole blocks of {} layers, and it has {}",
                       plan.cycle, plan.layers),
               "", "pass --layout unscanned");
}

}  // namespace

Tree place_layers(Tree flat, LayerPlan plan, Layout layout) {
  const Scheme& scheme = scheme_named(plan.scheme);
  if (plan.cycle == 0) plan.cycle = scheme.cycle;

  Tree placed;
  std::vector<Stack> stacks;
  std::map<Path, std::size_t> index;
  std::set<std::string_view> inner_keys;
  for (Leaf& leaf : flat) {
    const std::optional<Address> address = address_of(leaf.path);
    if (!address || address->keys != "layers_#") {
      placed.push_back(std::move(leaf));
      continue;
    }
    const std::vector<Site>& sites = scheme.sites(layout);
    const auto site = std::ranges::find_if(
        sites, [&](const Site& site) { return !site.older && range_of(site, plan).holds(address->number); });
    if (site == sites.end()) {
      throw mismatch("{} has no place in a model of {} laid out as `{}`", printable(leaf.path),
                     counted(plan.layers, "layer"), scheme.name);
    }
    for (std::size_t i = address->end; i < leaf.path.size(); ++i) inner_keys.insert(leaf.path[i].text);
    const auto [entry, is_new] =
        index.try_emplace(placed_path(leaf.path, *address, *site, range_of(*site, plan)), stacks.size());
    if (is_new) stacks.push_back({entry->first, &*site});
    if (!stacks[entry->second].layers.emplace(address->number, &leaf).second)
      throw invalid("{} is there twice", printable(leaf.path));
  }
  if (layout == Layout::kScanned) require_scannable(inner_keys, plan);
  for (Stack& stacked : stacks) {
    const Shape sizes = layer_axes(*stacked.site, plan);
    // Unscanned layers share one RNG, which is saved with the first layer that uses it. It cannot be stacked.
    if (std::ssize(stacked.layers) < volume(sizes) &&
        role_of(*stacked.layers.begin()->second) == Role::kRandom) {
      for (const auto& [layer, leaf] : stacked.layers) placed.push_back(*leaf);
    } else {
      placed.push_back(build(stacked, sizes));
    }
  }
  return placed;
}

}  // namespace tensorferry
