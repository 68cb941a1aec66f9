// place_layers(): sends each layer of the flat form to its site, and stacks those that share one.
#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "maxtext/borrowed.h"
#include "maxtext/layers.h"
#include "maxtext/numbering.h"
#include "view/views.h"

namespace tensorferry {
namespace {

// One leaf of the result, and the flat leaves that it is made of.
struct Stack {
  Path path;
  Shape sizes;  // of its layer axes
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

Leaf build(Stack& stacked, int parameter_axis) {
  const Shape& sizes = stacked.sizes;
  require_alike(stacked, volume(sizes));
  const Leaf& first = *stacked.layers.begin()->second;
  if (!first.tensor || sizes.empty()) return {std::move(stacked.path), first.tensor, first.kind, first.text};

  auto parts = mapped(stacked.layers, [](const auto& layer) { return layer.second->tensor; });
  const int axis = role_of(first) == Role::kParameter ? parameter_axis : 0;
  for (auto size = sizes.rbegin(); size != sizes.rend(); ++size) {
    std::vector<Tensor> coarser;
    for (auto part = parts.begin(); part != parts.end(); part += *size)
      coarser.push_back(stack({part, part + *size}, std::min(axis, part->rank())));
    parts = std::move(coarser);
  }
  const Leaf::Kind kind = first.kind == Leaf::Kind::kScalar ? Leaf::Kind::kArray : first.kind;
  return {std::move(stacked.path), parts.front(), kind, first.text};
}

Path placed_path(const Path& flat, const Address& address, const LayerPlace& place, const std::string& root) {
  Path path = readdress(flat, address, place.site->spell(place.at), root);
  if (address.end < flat.size() && !place.site->shares(flat[address.end].text))
    path[path.size() - (flat.size() - address.end)].text += place.site->suffix;
  return path;
}

bool is_lifted(const Path& flat, const Address& address, const LayerPattern& pattern) {
  if (address.end == flat.size()) return false;
  const auto module = pattern.lifted.find(flat[address.end].text);
  return module != pattern.lifted.end() && module->second == address.numbers.front();
}

// Most models with plain blocks have no place for trailing layers.
void require_scannable(const std::set<std::string_view>& keys, const LayerPlan& plan) {
  const Marker* marker = find_marker(keys);
  if (marker == nullptr || !marker->whole_blocks || plan.cycle < 1 || plan.layers % plan.cycle == 0) return;
  throw advise(invalid("MaxText scans this model only in whole blocks of {} layers, and it has {}",
                       plan.cycle, plan.layers),
               "", "pass --layout unscanned");
}

}  // namespace

LayerPlan uniform_plan(std::int64_t layers) { return {pattern_named("uniform"), layers}; }

Tree place_layers(Tree flat, LayerPlan plan, Layout layout) {
  const LayerPattern& pattern = *plan.pattern;
  if (plan.cycle == 0) plan.cycle = pattern.cycle;
  if (layout == Layout::kScanned || plan.always_copies) add_borrowed(flat, plan);

  std::map<std::int64_t, LayerPlace> places;
  Tree placed;
  std::vector<Stack> stacks;
  std::map<Path, std::size_t> index;
  std::set<std::string_view> inner_keys;
  for (Leaf& leaf : flat) {
    const std::optional<Address> address = address_of(leaf.path);
    if (!address || address->keys != kFlatKeys) {
      placed.push_back(std::move(leaf));
      continue;
    }
    if (layout == Layout::kScanned && is_lifted(leaf.path, *address, pattern)) {
      leaf.path = readdress(leaf.path, *address, {}, pattern.root);
      placed.push_back(std::move(leaf));
      continue;
    }
    const std::int64_t layer = address->numbers.front();
    if (!places.contains(layer)) places[layer] = locate_layer(layer, plan, layout);
    const LayerPlace& place = places[layer];
    if (place.site == nullptr) {
      throw mismatch("{} has no place in a model of {} laid out as `{}`", printable(leaf.path),
                     counted(plan.layers, "layer"), printable(pattern.name));
    }
    for (std::size_t i = address->end; i < leaf.path.size(); ++i) inner_keys.insert(leaf.path[i].text);
    const auto [entry, is_new] =
        index.try_emplace(placed_path(leaf.path, *address, place, pattern.root), stacks.size());
    if (is_new) stacks.push_back({entry->first, place.stack});
    if (!stacks[entry->second].layers.emplace(layer, &leaf).second)
      throw invalid("{} is there twice", printable(leaf.path));
  }
  if (layout == Layout::kScanned) require_scannable(inner_keys, plan);
  for (Stack& stacked : stacks) {
    // Unscanned layers share one RNG, which is saved with the first layer that uses it. It cannot be stacked.
    if (std::ssize(stacked.layers) < volume(stacked.sizes) &&
        role_of(*stacked.layers.begin()->second) == Role::kRandom) {
      for (const auto& [layer, leaf] : stacked.layers) placed.push_back(*leaf);
    } else {
      placed.push_back(build(stacked, pattern.axis));
    }
  }
  return placed;
}

}  // namespace tensorferry
