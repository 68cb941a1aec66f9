// flatten_layers(): finds which scheme and layout a tree has, then gives each layer its own leaves.
#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "recipe/layers.h"
#include "recipe/roles.h"
#include "recipe/schemes.h"
#include "view/views.h"

namespace tensorferry {
namespace {

using Holds = Site::Holds;

struct Layered {
  const Leaf* leaf;
  Address address;
  Role role;
  const Site* site = nullptr;

  // RNG state and empty containers may belong to a whole block. They then stay where they are.
  [[nodiscard]] bool needs_site() const { return leaf->tensor && role != Role::kRandom; }
};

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

// Every scheme and layout that has a site for all of the tree's layers.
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
  std::vector<std::string> places;
  for (const auto& [place, item] : samples) places.push_back(place);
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
  // With nothing else to go by, a naming that MaxText writes today counts for more than an older one.
  if (!std::ranges::all_of(readings, &Reading::older)) std::erase_if(readings, std::mem_fn(&Reading::older));
  readings.front().certain = readings.size() == 1;
  return readings.front();
}

// The sizes of `count` layer axes from `axis` on; empty if `tensor` has too few. MaxText stacks one axis at a
// time, so for a scalar the outer one comes last.
Shape layer_sizes(const Tensor& tensor, int axis, std::size_t count) {
  Shape rest = tensor.shape();
  Shape sizes;
  while (sizes.size() < count && rest.size() + sizes.size() >= count) {
    const auto size = rest.begin() + std::min<std::ptrdiff_t>(axis, std::ssize(rest) - 1);
    sizes.push_back(*size);
    rest.erase(size);
  }
  return sizes;
}

// The sizes of each site's layer axes, as most of its parameters have them.
struct Stacks {
  int parameter_axis;
  std::map<const Site*, Shape> sizes;
  bool unanimous = true;
};

Stacks measure_stacks(const std::vector<Layered>& items, int parameter_axis) {
  std::map<const Site*, std::map<Shape, std::pair<int, int>>> votes;  // of parameters, and of the others
  for (const Layered& item : items) {
    if (item.site == nullptr || !item.leaf->tensor) continue;
    const bool is_parameter = item.role == Role::kParameter;
    auto& tally = votes[item.site][layer_sizes(item.leaf->tensor, is_parameter ? parameter_axis : 0,
                                               item.site->stacks.size())];
    ++(is_parameter ? tally.first : tally.second);
  }
  Stacks stacks{parameter_axis};
  for (const auto& [site, tallies] : votes) {
    stacks.sizes[site] =
        std::ranges::max_element(tallies, {}, [](const auto& vote) { return vote.second; })->first;
    if (std::ranges::count_if(tallies, [](const auto& vote) { return vote.second.first > 0; }) > 1) {
      stacks.unanimous = false;
    }
  }
  return stacks;
}

// Variables are stacked on axis 0, but the router bias was once a parameter: there the shape decides.
int layer_axis(const Layered& item, const Stacks& stacks) {
  const Tensor& tensor = item.leaf->tensor;
  const Shape& sizes = stacks.sizes.at(item.site);
  const std::size_t count = item.site->stacks.size();
  const int usual = item.role == Role::kParameter ? stacks.parameter_axis : 0;
  const auto fail = [&](const std::string& problem) {
    return Error(Error::Kind::kMismatch, fmt::format("{} is {}, {}", printable(item.leaf->path),
                                                     format_type(tensor.dtype(), tensor.shape()), problem));
  };
  if (static_cast<std::size_t>(tensor.rank()) < count || sizes.size() < count) {
    throw fail("but the tensors there need an axis for the layers");
  }
  if (std::ranges::any_of(sizes, [](std::int64_t size) { return size < 1 || size > kMaxLayers; }) ||
      volume(sizes) > kMaxLayers) {
    throw fail(fmt::format("but a stack holds 1 to {} layers", kMaxLayers));
  }
  if (layer_sizes(tensor, usual, count) == sizes) return usual;
  if (item.role != Role::kParameter && layer_sizes(tensor, 1, count) == sizes) return 1;
  throw fail(fmt::format("but the tensors beside it hold {} layers on axis {}", format_shape(sizes), usual));
}

struct Piece {
  const Layered* item;
  Tensor tensor;
  std::int64_t block = 0;
  std::int64_t position = 0;

  std::int64_t& operator[](Coordinate which) { return which == Coordinate::kBlock ? block : position; }
};

// One piece for each layer that `item` holds. A leaf with no tensor is repeated.
std::vector<Piece> unstack(const Layered& item, const Stacks& stacks) {
  std::vector<Piece> pieces{{&item, item.leaf->tensor}};
  if (item.site->number) pieces[0][*item.site->number] = item.address.number;
  const int axis = item.leaf->tensor ? layer_axis(item, stacks) : 0;
  for (std::size_t level = 0; level < item.site->stacks.size(); ++level) {
    std::vector<Piece> finer;
    for (const Piece& whole : pieces) {
      for (std::int64_t index = 0; index < stacks.sizes.at(item.site).at(level); ++index) {
        Piece& piece = finer.emplace_back(whole);
        piece[item.site->stacks[level]] = index;
        if (whole.tensor) piece.tensor = take(whole.tensor, std::min(axis, whole.tensor.rank() - 1), index);
      }
    }
    pieces = std::move(finer);
  }
  return pieces;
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
    plan_.layers = 0;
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

// What is known of the sizes before the tree is measured.
LayerPlan prior_plan(const Scheme& scheme, const std::optional<LayerPlan>& known, const Marker* marker) {
  LayerPlan plan = known && known->scheme == scheme.name ? *known : LayerPlan{scheme.name};
  if (plan.cycle == 0 && marker != nullptr && marker->scheme == scheme.name) plan.cycle = marker->cycle;
  if (plan.cycle == 0) plan.cycle = scheme.cycle;
  // A marked tree is a whole model: if it has no blocks, none are missing from it.
  if (marker != nullptr) plan.layers = 0;
  return plan;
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

// Says which old naming was read, and makes sure that no layer was there under two.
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
    if (!paths.insert(leaf.path).second) {
      throw invalid("{} is there twice, under two namings of its layer", printable(leaf.path));
    }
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

  Stacks stacks = measure_stacks(items, 1);
  if (!stacks.unanimous && measure_stacks(items, 0).unanimous) {
    stacks = measure_stacks(items, 0);
    flat.notes.emplace_back("the layers are stacked on axis 0 (param_scan_axis=0)");
  }
  std::vector<Piece> pieces;
  // Tensors go first: they vouch for the sizes by which the other leaves are repeated.
  std::ranges::stable_partition(items,
                                [](const Layered& item) { return static_cast<bool>(item.leaf->tensor); });
  for (const Layered& item : items) {
    if (!stacks.sizes.contains(item.site)) {
      flat.tree.push_back(*item.leaf);
    } else {
      std::ranges::move(unstack(item, stacks), std::back_inserter(pieces));
    }
  }

  const LayerPlan prior = prior_plan(*reading.scheme, known, marker);
  const Numbering numbering(pieces, prior);
  for (const Piece& piece : pieces) flat.tree.push_back(flat_leaf(piece, numbering.layer_of(piece)));
  flat.layout = reading.layout;
  if (reading.certain) flat.plan = numbering.plan();
  if (prior.cycle == 0 && numbering.plan().cycle > 0) {
    flat.notes.push_back(
        fmt::format("a block is taken to have {}, as many as the tree shows; --model or --config would tell",
                    counted(numbering.plan().cycle, "layer")));
  }
  report_old_naming(items, flat);
  return flat;
}

}  // namespace tensorferry
