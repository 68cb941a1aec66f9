// Finds the keys of a path that say which layer it is in.
#pragma once
#include <optional>

#include "core/model_limits.h"
#include "core/tree.h"
#include "maxtext/patterns.h"

namespace tensorferry {

// The keys of the flat form, as in Site::keys.
inline constexpr const char* kFlatKeys = "layers_#";

struct Address {
  std::size_t root = 0;   // the position of `decoder`; it equals `begin` in a model that has no such key
  std::size_t begin = 0;  // the layer's keys are path[begin, end)
  std::size_t end = 0;
  std::string keys;  // in the form of Site::keys
  std::string at;    // as they are stored, in the form of Site::at
  std::string suffix;
  std::vector<std::int64_t> numbers;
};

// The keys that a set of patterns with one root have for layers.
class LayerKeys {
 public:
  // Takes the built-in patterns that have this root, and `own` if it has it too.
  explicit LayerKeys(std::string root = kDecoder, const SharedPattern& own = nullptr);

  // Returns the keys for the root under which `tree` has its layers. `known` may be null.
  [[nodiscard]] static LayerKeys of(const Tree& tree, const SharedPattern& known = nullptr);

  [[nodiscard]] const std::vector<SharedPattern>& patterns() const { return patterns_; }
  [[nodiscard]] bool is_layer_key(std::string_view key) const;

  // Returns nullopt for a path outside the layers. Throws Error for layers that no pattern covers, such as
  // pipeline-parallel ones.
  [[nodiscard]] std::optional<Address> address_of(const Path& path) const;

 private:
  bool take_key(const Path& path, Address& address) const;

  std::string root_;
  std::vector<SharedPattern> patterns_;
  std::map<std::string, std::string, std::less<>> stems_;  // maps a key without its number to its spelling
  std::set<std::string> suffixes_;
};

// Returns the address of a path of the flat form, or of any other with a built-in pattern under `decoder`.
[[nodiscard]] std::optional<Address> address_of(const Path& path);

// A model with no `decoder` is known by the marks of its pattern. Returns the keys above each such model.
[[nodiscard]] std::set<Path> marked_prefixes(const Tree& tree);

// Returns `path` with `keys` in place of those at `address`, and `root`, which may be empty, above them.
[[nodiscard]] Path readdress(const Path& path, const Address& address, const Path& keys,
                             const std::string& root = kDecoder);

}  // namespace tensorferry
