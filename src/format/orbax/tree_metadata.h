// The JSON files of an Orbax item: _METADATA, which lists the leaves, and those that add to it.
#pragma once
#include <map>
#include <optional>
#include <set>

#include "core/tree.h"
#include "format/file_names.h"

namespace tensorferry::orbax {

// Limits each of these files. It is enough for the largest number of leaves.
inline constexpr std::int64_t kMaxTreeFileBytes = 1 << 30;

struct TreeMetadata {
  Tree leaves;                // with paths and kinds, but no values
  std::set<Path> aggregated;  // the leaves whose values are in the msgpack file
  bool zarr3 = false;
  std::optional<bool> ocdbt;
  bool stores_every_chunk = false;
};

// Returns the name of a leaf's zarr array or string.
[[nodiscard]] inline std::string stored_name(const Path& path) { return join(path, '.'); }

// Decodes _METADATA. In this and the next two functions, `json` needs spare capacity of kReadSlack bytes.
[[nodiscard]] TreeMetadata decode_tree(const std::string& json);
// Returns the PRNG implementation of each typed random key, by stored name.
[[nodiscard]] std::map<std::string, std::string> decode_key_types(const std::string& json);
// Returns the value of each string leaf, by stored name.
[[nodiscard]] std::map<std::string, std::string> decode_strings(const std::string& json);

// Returns the content of _METADATA, and of the other files where the tree needs them, by file name.
[[nodiscard]] std::map<std::string, std::string> encode_tree(const Tree& tree, bool zarr3, bool ocdbt);

}  // namespace tensorferry::orbax
