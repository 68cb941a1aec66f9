// flatten_layers(): finds which scheme and layout a tree has, then gives each layer its own leaves.
#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "maxtext/layers.h"
#include "maxtext/unstack.h"

namespace tensorferry {
namespace {

using Holds = Site::Holds;

struct Reading {
  const Scheme* scheme;
  Layout layout;
  bool older = false;
  bool certain = true;
};

const Site* find_site(const std::vector<Site>& sites, const Layered& item) {
  const Path& path = item.leaf->path;
  const bool has_module = item.address.end < path.size();
  if (!has_module && !item.leaf->tensor) return nullptr;
  const auto site = std::ranges::find_if(sites, [&](const Site& site) {
    return site.keys == item.address.keys &&
           (site.suffix == item.address.suffix || (has_module && site.shares(path[item.address.end].text)));
  });
  return site == sites.end() ? nullptr : &*site;
}

// Returns every scheme and layout that has a site for all of the tree's layers.
std::vector<Reading> possible_readings(const std::vector<Layered>& items) {
  std::map<std::string, const Layered*> samples;
  for (const Layered& item : items) {
    if (!item.needs_site()) continue;
    samples.emplace(item.address.keys + (item.address.suffix.empty() ? "" : "/*") + item.address.suffix,
                    &item);
  }
  std::vector<Reading> readings;
  for (const Scheme& scheme : schemes()) {
    for (const Layout layout : {Layout::kScanned, Layout::kUnscanned}) {
      Reading reading{&scheme, layout};
      const bool covers = std::ranges::all_of(samples, [&](const auto& sample) {
        const Site* site = find_site(scheme.sites(layout), *sample.second);
        reading.older = reading.older || (site != nullptr && site->older);
        return site != nullptr;
      });
      if (covers) readings.push_back(reading);
    }
  }
  if (!readings.empty()) return readings;
  const auto places = mapped(samples, [](const auto& sample) { return std::string(sample.first); });
  throw advise(invalid("its layers are under {}, which is no known layout", listed(places)),
               "it mixes scanned and unscanned layers, or it is a model that has a layout of its own");
}

Reading choose_reading(std::vector<Reading> readings, const std::optional<LayerPlan>& known,
                       const Marker* marker) {
  const auto named = [&](const std::string& name) {
    return std::ranges::find_if(readings,
                                [&](const Reading& reading) { return reading.scheme->name == name; });
  };
  if (known && named(known->scheme) != readings.end()) return *named(known->scheme);
  if (marker != nullptr && named(marker->scheme) != readings.end()) return *named(marker->scheme);
  // All else being equal, a naming that current MaxText writes is preferred to an older one.
  if (!std::ranges::all_of(readings, &Reading::older)) std::erase_if(readings, std::mem_fn(&Reading::older));
  readings.front().certain = readings.size() == 1;
  return readings.front();
}

// Turns a piece's coordinates into its layer number. A tree may hold only some of the layers, as an adapter
// does, so the sizes are the larger of what it shows and what is known.
class Numbering {
 public:
  Numbering(const std::vector<Piece>& pieces, const LayerPlan& known) : plan_(known) {
    for (const Piece& piece : pieces) {
      const Holds holds = piece.item->site->holds;
      if (holds == Holds::kDense) plan_.dense_layers = std::max(plan_.dense_layers, piece.block + 1);
      if (holds == Holds::kBlocks) plan_.cycle = std::max(plan_.cycle, piece.position + 1);
      if (holds == Holds::kLocal) local_layers_ = std::max(local_layers_, piece.position + 1);
      if (holds != Holds::kRemainder) blocks_ = std::max(blocks_, piece.block + 1);
    }
    if (local_layers_ > 0) plan_.cycle = local_layers_ + 1;
    if (blocks_ == 0 && plan_.cycle > 0) blocks_ = known.layers / plan_.cycle;
    for (const Piece& piece : pieces) plan_.layers = std::max(plan_.layers, layer_of(piece) + 1);
  }

  [[nodiscard]] const LayerPlan& plan() const { return plan_; }

  [[nodiscard]] std::int64_t layer_of(const Piece& piece) const {
    switch (piece.item->site->holds) {
      case Holds::kAll:
      case Holds::kDense:
        return piece.block;
      case Holds::kMoe:
        return plan_.dense_layers + piece.block;
      case Holds::kGlobal:
        return (piece.block + 1) * plan_.cycle - 1;
      case Holds::kRemainder:
        return blocks_ * plan_.cycle + piece.position;
      default:
        return piece.block * plan_.cycle + piece.position;
    }
  }

 private:
  LayerPlan plan_;
  std::int64_t blocks_ = 0;
  std::int64_t local_layers_ = 0;
};

// Returns the sizes that are known before the tree is measured.
LayerPlan prior_plan(const Scheme& scheme, const std::optional<LayerPlan>& known, const Marker* marker) {
  LayerPlan plan = known && known->scheme == scheme.name ? *known : LayerPlan{scheme.name};
  if (plan.cycle == 0 && marker != nullptr && marker->scheme == scheme.name) plan.cycle = marker->cycle;
  if (plan.cycle == 0) plan.cycle = scheme.cycle;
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
    std::string& module = path[address.begin + 1].text;
    module.resize(module.size() - address.suffix.size());
  }
  return {std::move(path), piece.tensor, leaf.kind, leaf.text};
}

// Reports which old naming was read, and checks that no layer appears under two namings.
void report_old_naming(const std::vector<Layered>& items, FlatTree& flat) {
  const auto old = std::ranges::find_if(items, [](const Layered& item) {
    return item.site != nullptr && (item.site->older || item.address.respelled);
  });
  if (old == items.end()) return;
  const auto keys = old->leaf->path.begin();
  flat.old_naming = printable(Path(keys + static_cast<std::ptrdiff_t>(old->address.begin),
                                   keys + static_cast<std::ptrdiff_t>(old->address.end)));
  flat.notes.push_back(fmt::format("the layers have an older naming ({})", flat.old_naming));
  std::set<Path> paths;
  for (const Leaf& leaf : flat.tree) {
    if (!paths.insert(leaf.path).second)
      throw invalid("{} is there twice, under two namings of its layer", printable(leaf.path));
  }
}

}  // namespace

FlatTree flatten_layers(Tree tree, const std::optional<LayerPlan>& known) {
  FlatTree flat;
  std::vector<Layered> items;
  std::set<std::string_view> inner_keys;
  for (const Leaf& leaf : tree) {
    std::optional<Address> address = address_of(leaf.path);
    if (!address) {
      flat.tree.push_back(leaf);
      continue;
    }
    for (std::size_t i = address->end; i < leaf.path.size(); ++i) inner_keys.insert(leaf.path[i].text);
    items.push_back({&leaf, std::move(*address), role_of(leaf)});
  }
  if (std::ranges::none_of(items, &Layered::needs_site)) return {std::move(tree)};

  const Marker* marker = find_marker(inner_keys);
  const Reading reading = choose_reading(possible_readings(items), known, marker);
  for (Layered& item : items) item.site = find_site(reading.scheme->sites(reading.layout), item);

  const Unstacked unstacked = unstack_layers(items);
  for (const Leaf* leaf : unstacked.unplaced) flat.tree.push_back(*leaf);

  LayerPlan prior = prior_plan(*reading.scheme, known, marker);
  // Only an adapter may leave layers out. Any other tree has as many as it shows.
  if (!is_adapter(items)) prior.layers = 0;
  const Numbering numbering(unstacked.pieces, prior);
  for (const Piece& piece : unstacked.pieces)
    flat.tree.push_back(flat_leaf(piece, numbering.layer_of(piece)));
  flat.layout = reading.layout;
  flat.odd_stacking = unstacked.odd_axis;
  LayerPlan plan = numbering.plan();
  if (known && known->scheme == plan.scheme && prior.cycle > 0 && plan.cycle != prior.cycle) {
    flat.odd_stacking =
        fmt::format("its blocks have {} layers, and the model's have {}", plan.cycle, prior.cycle);
    plan.cycle = prior.cycle;
  }
  if (reading.certain) flat.plan = plan;
  if (!flat.odd_stacking.empty()) flat.notes.push_back(flat.odd_stacking);
  if (prior.cycle == 0 && numbering.plan().cycle > 0) {
    flat.notes.push_back(
        fmt::format("a block is taken to have {}, as many as the tree shows; --model or --config would tell",
                    counted(numbering.plan().cycle, "layer")));
  }
  report_old_naming(items, flat);
  return flat;
}

std::optional<Layout> layout_of(const Tree& tree) {
  // Only nested paths have layers, and a large model's flat names are not worth a copy.
  if (std::ranges::none_of(tree, [](const Leaf& leaf) { return leaf.path.size() > 1; })) return std::nullopt;
  return probe([&] { return flatten_layers(tree, std::nullopt).layout; });
}

}  // namespace tensorferry
