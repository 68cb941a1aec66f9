// Describes where a model keeps its layers, and holds the parsed recipes/layers.yaml.
//
// A model's layers are some leading ones, then blocks that repeat, then trailing ones that fill no block. The
// blocks form one segment or several. A LayerPattern has a Site for each place in a tree that holds some of
// them. A LayerPlan (layers.h) gives the numbers, and address.h finds a site's keys in a path.
#pragma once
#include <array>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "core/path.h"
#include "tensorferry/options.h"

namespace tensorferry {

inline constexpr const char* kDecoder = "decoder";

// `layer` counts through the model. `position` counts within a block, or among leading or trailing layers.
enum class Coordinate : std::uint8_t { kLayer, kSegment, kBlock, kPosition };

struct Coordinates {
  std::array<std::int64_t, 4> values{};

  std::int64_t& operator[](Coordinate which) { return values.at(static_cast<std::size_t>(which)); }
  std::int64_t operator[](Coordinate which) const { return values.at(static_cast<std::size_t>(which)); }
};

struct Site {
  enum class Holds : std::uint8_t { kAll, kOutside, kLeading, kTrailing, kBlocks, kLocal, kGlobal };

  std::string at;      // "layers/layers_#" or "prefix_layers/#"
  std::string keys;    // the same, with each number joined to the key before it
  std::string suffix;  // the suffix of the key that follows them
  Holds holds = Holds::kAll;
  std::vector<Coordinate> numbers;  // what each # counts
  std::vector<Coordinate> stacks;   // the layer axes, outermost first
  bool older = false;               // it is read, and never written
  std::string needs;                // the argument without which MaxText does not load it

  [[nodiscard]] bool has(Coordinate which) const;
  [[nodiscard]] bool is_in_blocks() const { return holds >= Holds::kBlocks; }
  [[nodiscard]] Path spell(const Coordinates& layer) const;
  // The two halves of a layer share their RNG state. It has no suffix, and goes with the first half.
  [[nodiscard]] bool shares(std::string_view key) const {
    return holds == Holds::kLocal && (key == "rngs" || key == "dropout");
  }
};

// Takes the fields of a site as docs/recipes.md has them. Throws Error unless they tell its layers apart.
[[nodiscard]] Site make_site(std::string_view at, std::string_view holds,
                             const std::vector<std::string>& stacks);

struct LayerPattern {
  std::string name;
  std::string root = kDecoder;  // the key above the layers; empty if they are at the top of the model
  int axis = 1;                 // the first layer axis of a parameter
  std::int64_t cycle = 0;       // the usual number of layers in a block, or 0
  std::vector<Site> scanned;
  std::vector<Site> unscanned = {make_site("layers_{layer}", "all", {})};  // empty if it is as `scanned`
  std::map<std::string, std::int64_t> lifted;  // modules that one layer has, and a scanned tree keeps apart
  std::vector<Path> marks, adapter_marks;      // the keys that show a tree with no `decoder` to be MaxText's

  [[nodiscard]] const std::vector<Site>& sites(Layout layout) const {
    return layout == Layout::kScanned || unscanned.empty() ? scanned : unscanned;
  }
  [[nodiscard]] bool has_leading() const;
  [[nodiscard]] bool has_cycle() const;
  [[nodiscard]] bool has_segments() const;
};

using SharedPattern = std::shared_ptr<const LayerPattern>;

struct Marker {
  std::vector<std::string> keys;
  SharedPattern pattern;
  std::int64_t cycle = 0;
  bool whole_blocks = false;  // MaxText cannot scan this model with trailing layers
};

// MaxText's names for the modules that the classifier of paths has to know.
struct ModuleNames {
  std::set<std::string, std::less<>> roots;    // the modules at the top of a model
  std::set<std::string, std::less<>> routers;  // the modules whose `gate/bias` has the role kRouterBias
  std::string router_biases;                   // the collection of those biases
  std::string tower;
  std::map<std::string, std::string>
      tables;  // the collection of each other weight that gradients do not train
};

struct LayerCatalog {
  std::vector<SharedPattern> patterns;
  std::vector<Marker> markers;
  std::map<std::string, std::string> spellings;  // maps a faulty layer key to the right one
  std::map<std::string, std::string> refused;    // maps a word in a key to the reason
  ModuleNames modules;
};

[[nodiscard]] const LayerCatalog& layer_catalog();
[[nodiscard]] inline const ModuleNames& module_names() { return layer_catalog().modules; }

// Throws an Error that lists the built-in patterns if none has this name.
[[nodiscard]] SharedPattern pattern_named(std::string_view name);

// `keys` are those that occur inside a tree's layers. Returns null if they match no marker.
[[nodiscard]] const Marker* find_marker(const std::set<std::string_view>& keys);

}  // namespace tensorferry
