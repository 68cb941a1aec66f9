// Encodes and decodes OCDBT, TensorStore's key-value format: a manifest that points to a B+tree. No file is
// opened here.
#pragma once
#include <functional>
#include <string>
#include <vector>

#include "format/limits.h"
#include "format/ocdbt/constants.h"
#include "format/stream.h"

namespace tensorferry::ocdbt {

struct DataFile {
  std::string path;
  std::size_t base_length = 0;  // this much of the path is inherited by the nodes in the file
};

// A byte range of a data file. `file` indexes the table of files that was stored with the reference.
struct Reference {
  std::size_t file = 0;
  std::int64_t offset = 0;
  std::int64_t length = 0;
};

struct Manifest {
  std::vector<DataFile> files;
  std::optional<Reference> root;  // the root of the last version; nullopt for an empty database
  int height = 0;
};

// A key's value, or in an interior node the child that starts at the key.
struct Item {
  std::string_view key;
  std::optional<Reference> reference;  // nullopt for an inline value
  std::string_view value;              // the inline value
  std::size_t common_prefix = 0;       // for a child, how much of the key all keys below it leave out
};

[[nodiscard]] Manifest decode_manifest(const OpenFile& file);

// Limits what the nodes of one tree declare in total. Each amount is counted before it is decoded.
struct Totals {
  Quota keys{kMaxKeys, "16,777,216 OCDBT keys"};
  Quota bytes{4 * kGiB, "4 GiB in OCDBT nodes"};
};

// Fills `files`, and then calls `visit` for each item of the node. It streams the node, whose inline values
// may be far larger than its stored size.
void decode_node(const OpenFile& file, const Reference& where, int height, Totals& totals,
                 std::vector<DataFile>& files, const std::function<void(const Item&)>& visit);

struct Statistics {
  std::int64_t keys = 0;
  std::int64_t tree_bytes = 0;
  std::int64_t value_bytes = 0;  // bytes of the values that are not inline
};

// `items` ascend by key. An interior node, of height 1, also needs each child's statistics.
[[nodiscard]] std::string encode_node(int height, std::span<const std::string> files,
                                      std::span<const Item> items, std::span<const Statistics> children);

// `root` is a range of `file`.
[[nodiscard]] std::string encode_manifest(const std::string& file, const std::optional<Reference>& root,
                                          int height, const Statistics& statistics);

}  // namespace tensorferry::ocdbt
