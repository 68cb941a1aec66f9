// Holds the parsed recipes/layers.yaml, and matches the layer keys of a path against it.
#pragma once
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/model_limits.h"
#include "core/tree.h"
#include "tensorferry/options.h"

namespace tensorferry {

// Layer number = the group's first layer + block * cycle + position.
enum class Coordinate : std::uint8_t { kBlock, kPosition };

// One place under `decoder` that holds layers.
struct Site {
  enum class Holds : std::uint8_t { kAll, kDense, kMoe, kBlocks, kLocal, kGlobal, kRemainder };

  std::string keys;    // "layers/layers_#"
  std::string suffix;  // the suffix of the key that follows them
  Holds holds = Holds::kAll;
  std::optional<Coordinate> number;
  std::vector<Coordinate> stacks;
  bool older = false;

  // The two halves of a layer share their RNG state. It has no suffix, and goes with the first half.
  [[nodiscard]] bool shares(std::string_view key) const {
    return holds == Holds::kLocal && (key == "rngs" || key == "dropout");
  }
};

struct Scheme {
  std::string name;
  std::int64_t cycle = 0;  // 0 if the scheme has no default
  std::vector<Site> scanned, unscanned;

  [[nodiscard]] const std::vector<Site>& sites(Layout layout) const {
    return layout == Layout::kScanned ? scanned : unscanned;
  }
};

struct Marker {
  std::vector<std::string> keys;
  std::string scheme;
  std::int64_t cycle = 0;
  bool whole_blocks = false;  // MaxText cannot scan this model with a remainder
};

// The keys of a path that say which layer it is in, as current MaxText spells them.
struct Address {
  std::size_t begin = 0;  // they are path[begin, end)
  std::size_t end = 0;
  std::string keys;  // in the form of Site::keys
  std::string suffix;
  std::int64_t number = 0;
  bool respelled = false;
};

// MaxText's names for the modules that the classifier of paths has to know.
struct ModuleNames {
  std::set<std::string, std::less<>> roots;    // the modules at the top of a model
  std::set<std::string, std::less<>> routers;  // the modules whose `gate/bias` has the role kRouterBias
  std::string router_biases;                   // the collection of those biases
  std::string tower;
};

[[nodiscard]] const ModuleNames& module_names();
[[nodiscard]] const std::vector<Scheme>& schemes();

// Throws an Error that lists the known schemes if none has this name.
[[nodiscard]] const Scheme& scheme_named(std::string_view name);

// `keys` are those that occur inside a tree's layers. Returns null if they match no marker.
[[nodiscard]] const Marker* find_marker(const std::set<std::string_view>& keys);

// Returns nullopt for a path outside the layers. Throws Error for layers that no scheme covers, such as
// pipeline-parallel ones.
[[nodiscard]] std::optional<Address> address_of(const Path& path);

// Returns `keys` as a path, with `number` in place of `#`.
[[nodiscard]] Path spell(std::string_view keys, std::int64_t number);

// Returns `path` with `keys` in place of those at `address`.
[[nodiscard]] Path readdress(const Path& path, const Address& address, const Path& keys);

}  // namespace tensorferry
