// flatten_layers(): finds which pattern and layout a tree has, then gives each layer its own leaves.
#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "maxtext/borrowed.h"
#include "maxtext/layers.h"
#include "maxtext/numbering.h"

namespace tensorferry {
namespace {

struct Reading {
  SharedPattern pattern;
  Layout layout;
  bool older = false;
  bool has_outside = false;  // the tree has layers that keep their own numbers beside a stack
  bool certain = true;
};

const Site* find_site(const std::vector<Site>& sites, const Layered& item) {
  const Path& path = item.leaf->path;
  const bool has_module = item.address.end < path.size();
  if (!has_module && !item.leaf->tensor) return nullptr;
  const auto site = std::ranges::find_if(sites, [&](const Site& site) {
    // `layers/layers/0` and `layers/layers_0` are different places.
    return (site.needs.empty() ? site.keys == item.address.keys : site.at == item.address.at) &&
           (site.suffix == item.address.suffix || (has_module && site.shares(path[item.address.end].text)));
  });
  return site == sites.end() ? nullptr : &*site;
}

// Returns every pattern that has a site for all of the tree's layers, with the layout in which it does.
std::vector<Reading> possible_readings(const std::vector<Layered>& items, const LayerKeys& keys) {
  std::map<std::string, const Layered*> samples;
  for (const Layered& item : items) {
    if (!item.needs_site()) continue;
    samples.emplace(item.address.at + (item.address.suffix.empty() ? "" : "/*") + item.address.suffix, &item);
  }
  std::vector<Reading> readings;
  for (const SharedPattern& pattern : keys.patterns()) {
    for (const Layout layout : {Layout::kUnscanned, Layout::kScanned}) {
      Reading reading{pattern, pattern->unscanned.empty() ? Layout::kScanned : layout};
      const bool covers = std::ranges::all_of(samples, [&](const auto& sample) {
        const Site* site = find_site(pattern->sites(layout), *sample.second);
        if (site == nullptr) return false;
        reading.older = reading.older || (site->older && site->needs.empty());
        reading.has_outside = reading.has_outside || site->holds == Site::Holds::kOutside;
        return true;
      });
      if (!covers) continue;
      readings.push_back(reading);
      break;
    }
  }
  if (!readings.empty()) return readings;
  const auto places = mapped(samples, [](const auto& sample) { return std::string(sample.first); });
  throw advise(invalid("its layers are under {}, which is no known layout", listed(places)),
               "it mixes scanned and unscanned layers, or it is a model that has a layout of its own");
}

Reading choose_reading(std::vector<Reading> readings, const std::optional<LayerPlan>& known,
                       const Marker* marker) {
  for (const SharedPattern& told : {known ? known->pattern : nullptr, marker ? marker->pattern : nullptr}) {
    const auto reading = std::ranges::find(readings, told, &Reading::pattern);
    if (reading != readings.end()) return *reading;
  }
  // Most models with a place for layers outside the scan have some.
  const auto lacks_outside = [](const Reading& reading) {
    return !reading.has_outside && std::ranges::count(reading.pattern->sites(reading.layout),
                                                      Site::Holds::kOutside, &Site::holds) > 0;
  };
  if (!std::ranges::all_of(readings, lacks_outside)) std::erase_if(readings, lacks_outside);
  // All else being equal, a naming that current MaxText writes is preferred to an older one.
  if (!std::ranges::all_of(readings, &Reading::older)) std::erase_if(readings, std::mem_fn(&Reading::older));
  readings.front().certain = readings.size() == 1;
  return readings.front();
}

// Returns the sizes that are known before the tree is measured.
LayerPlan prior_plan(const SharedPattern& pattern, const std::optional<LayerPlan>& known,
                     const Marker* marker) {
  LayerPlan plan = known && known->pattern == pattern ? *known : LayerPlan{pattern};
  if (plan.cycle == 0 && marker != nullptr && marker->pattern == pattern) plan.cycle = marker->cycle;
  if (plan.cycle == 0) plan.cycle = pattern->cycle;
  return plan;
}

bool is_adapter(const std::vector<Layered>& items) {
  return std::ranges::all_of(items,
                             [](const Layered& item) { return !item.needs_site() || is_factor(*item.leaf); });
}

Leaf flat_leaf(const Piece& piece, std::int64_t layer) {
  const Leaf& leaf = *piece.item->leaf;
  const Address& address = piece.item->address;
  Path path = readdress(leaf.path, address, {{"layers_" + std::to_string(layer)}});
  if (!address.suffix.empty()) {
    std::string& module = path[address.root + 2].text;
    module.resize(module.size() - address.suffix.size());
  }
  return {std::move(path), piece.tensor, leaf.kind, leaf.text};
}

// Puts each module that the pattern keeps apart back into its layer.
void lower_modules(Tree& tree, const LayerPattern& pattern) {
  for (const auto& [module, layer] : pattern.lifted) {
    Path keys = {{module}};
    if (!pattern.root.empty()) keys.insert(keys.begin(), {pattern.root});
    for (Leaf& leaf : tree) {
      const auto found = std::search(leaf.path.begin(), leaf.path.end(), keys.begin(), keys.end());
      if (found == leaf.path.end()) continue;
      const auto root = static_cast<std::size_t>(found - leaf.path.begin());
      leaf.path = readdress(leaf.path, {.root = root, .end = root + keys.size() - 1},
                            {{"layers_" + std::to_string(layer)}});
    }
  }
}

// Returns `plan` with a pattern that prefers the sites and the axis that the tree has.
LayerPlan plan_as_found(LayerPlan plan, const std::vector<Layered>& items, Layout layout, int axis) {
  std::set<const Site*> used;
  for (const Layered& item : items) {
    if (item.needs_site()) used.insert(item.site);
  }
  std::vector<Site> sites;
  for (const Site* site : used) sites.emplace_back(*site).older = false;
  append(sites, plan.pattern->sites(layout));
  auto pattern = std::make_shared<LayerPattern>(*plan.pattern);
  pattern->axis = axis;
  (layout == Layout::kScanned ? pattern->scanned : pattern->unscanned) = std::move(sites);
  plan.pattern = std::move(pattern);
  return plan;
}

void report_old_naming(const std::vector<Layered>& items, FlatTree& flat) {
  const auto old = std::ranges::find_if(items, [](const Layered& item) {
    return item.site != nullptr && (item.site->older || item.address.at != item.site->at);
  });
  if (old == items.end()) return;
  const auto keys = old->leaf->path.begin();
  flat.old_naming = printable(Path(keys + static_cast<std::ptrdiff_t>(old->address.begin),
                                   keys + static_cast<std::ptrdiff_t>(old->address.end)));
  flat.needs = old->site->needs;
  flat.notes.push_back(
      flat.needs.empty() ? fmt::format("the layers have an older naming ({})", flat.old_naming)
                         : fmt::format("the layers are named as under {} ({})", flat.needs, flat.old_naming));
}

void require_distinct_paths(const Tree& flat) {
  std::set<Path> paths;
  for (const Leaf& leaf : flat) {
    if (!paths.insert(leaf.path).second)
      throw invalid("{} is there twice, under two namings of its layer", printable(leaf.path));
  }
}

// Says how the blocks of `found` differ from the model's, and gives it the model's.
std::string adopt_blocks(const LayerPlan& model, LayerPlan& found) {
  std::string difference;
  if (model.cycle > 0 && found.cycle != model.cycle)
    difference = fmt::format("its blocks have {} layers, and the model's have {}", found.cycle, model.cycle);
  if (!model.segments.empty() && found.segments != model.segments)
    difference = "its layers form other segments than the model's";
  if (difference.empty()) return difference;
  found.cycle = model.cycle;
  found.segments = model.segments;
  return difference;
}

}  // namespace

FlatTree flatten_layers(Tree tree, const std::optional<LayerPlan>& known) {
  const LayerKeys keys = LayerKeys::of(tree, known ? known->pattern : nullptr);
  FlatTree flat;
  std::vector<Layered> items;
  std::set<std::string_view> inner_keys;
  for (const Leaf& leaf : tree) {
    std::optional<Address> address = keys.address_of(leaf.path);
    if (!address) {
      flat.tree.push_back(leaf);
      continue;
    }
    for (std::size_t i = address->end; i < leaf.path.size(); ++i) inner_keys.insert(leaf.path[i].text);
    items.push_back({&leaf, std::move(*address), role_of(leaf)});
  }
  if (std::ranges::none_of(items, &Layered::needs_site)) return {std::move(tree)};

  const Marker* marker = find_marker(inner_keys);
  const Reading reading = choose_reading(possible_readings(items, keys), known, marker);
  const LayerPattern& pattern = *reading.pattern;
  for (Layered& item : items) item.site = find_site(pattern.sites(reading.layout), item);
  if (reading.layout == Layout::kScanned) lower_modules(flat.tree, pattern);

  const Unstacked unstacked = unstack_layers(items, pattern.axis);
  for (const Leaf* leaf : unstacked.unplaced) flat.tree.push_back(*leaf);

  LayerPlan prior = prior_plan(reading.pattern, known, marker);
  // Only an adapter may leave layers out. Any other tree has as many as it shows.
  if (!is_adapter(items)) prior.layers = 0;
  const Numbering numbering(unstacked.pieces, prior);
  for (const Piece& piece : unstacked.pieces)
    flat.tree.push_back(flat_leaf(piece, numbering.layer_of(piece)));
  flat.layout = reading.layout;
  flat.odd_stacking = unstacked.odd_axis;
  flat.has_one_layout = pattern.unscanned.empty();
  flat.as_found = plan_as_found(numbering.plan(), items, reading.layout, unstacked.axis);
  if (remove_borrowed(flat.tree, prior)) {
    flat.as_found.always_copies = true;
    flat.notes.push_back(fmt::format("the unused {} of {} is not part of the model",
                                     printable(prior.borrowed),
                                     counted(std::ssize(prior.borrowers), "layer")));
  }
  LayerPlan plan = numbering.plan();
  const bool is_known = known && known->pattern == plan.pattern;
  if (const std::string difference = is_known ? adopt_blocks(prior, plan) : ""; !difference.empty())
    flat.odd_stacking = difference;
  if (reading.certain) flat.plan = plan;
  if (!flat.odd_stacking.empty()) flat.notes.push_back(flat.odd_stacking);
  if (prior.cycle == 0 && numbering.plan().cycle > 0) {
    flat.notes.push_back(
        fmt::format("a block is taken to have {}, as many as the tree shows; --model or --config would tell",
                    counted(numbering.plan().cycle, "layer")));
  }
  if (!is_known && is_adapter(items) && (reading.has_outside || !plan.segments.empty()))
    flat.notes.emplace_back(
        "its layers are numbered as if it adapted all of them; --model or --config would tell");
  report_old_naming(items, flat);
  if (!flat.old_naming.empty() || reading.has_outside) require_distinct_paths(flat.tree);
  return flat;
}

std::optional<Layout> layout_of(const Tree& tree) {
  // Only nested paths have layers, and a large model's flat names are not worth a copy.
  if (std::ranges::none_of(tree, [](const Leaf& leaf) { return leaf.path.size() > 1; })) return std::nullopt;
  return probe([&] { return flatten_layers(tree, std::nullopt).layout; });
}

}  // namespace tensorferry
