// The JSON files of an Orbax item: _METADATA, which lists the leaves, and those that add to it.
#pragma once
#include <map>
#include <optional>
#include <set>

#include "core/tree.h"
#include "format/file_names.h"

namespace tensorferry::orbax {

// Of each of these files: room for the most leaves.
inline constexpr std::int64_t kMaxTreeFileBytes = 1 << 30;

struct TreeMetadata {
  Tree leaves;                // with paths and kinds, but no values
  std::set<Path> aggregated;  // the leaves whose values are in the msgpack file
  bool zarr3 = false;
  std::optional<bool> ocdbt;
  bool stores_every_chunk = false;
};

// The name of a leaf's zarr array or string.
[[nodiscard]] inline std::string stored_name(const Path& path) { return join(path, '.'); }

// The texts have spare capacity of kReadSlack bytes.
[[nodiscard]] TreeMetadata decode_tree(const std::string& json);
// From stored name to generator, for the typed random keys.
[[nodiscard]] std::map<std::string, std::string> decode_key_types(const std::string& json);
// From stored name to value.
[[nodiscard]] std::map<std::string, std::string> decode_strings(const std::string& json);

// From file name to content: _METADATA, and the others where the tree needs them.
[[nodiscard]] std::map<std::string, std::string> encode_tree(const Tree& tree, bool zarr3, bool ocdbt);

}  // namespace tensorferry::orbax
