// Reads and writes the index of an OCDBT database in a folder.
//
// A database is a manifest that points to a B+tree, whose values are inline or are ranges of data files.
// open_database() reads the tree into a KeyValues. IndexWriter writes a tree over the data files that the
// Orbax writer has filled. Both leave the byte layout to codec.h.
#pragma once
#include "format/file_names.h"
#include "format/key_value.h"
#include "format/ocdbt/codec.h"
#include "format/sidecar.h"
#include "store/staging.h"

namespace tensorferry::ocdbt {

// Our data files and index files are in this folder of a database.
inline constexpr const char* kDataFolder = "d";

// Reads the entire tree of the last version. Inline values past `inline_memory` bytes go to a temporary file.
// The files must be those that `sidecar` lists, with their sizes. `on_key` is called with each key.
using KeyVisitor = std::function<void(std::string_view)>;
[[nodiscard]] std::shared_ptr<const KeyValues> open_database(const Location& folder,
                                                             std::int64_t inline_memory,
                                                             const Sidecar& sidecar = {.version = 0},
                                                             const KeyVisitor& on_key = {});

// Returns the name of a data file in its database's folder. No other save has a file of that name.
[[nodiscard]] std::string data_file(const Staging& staging, std::size_t number);

// Takes keys in ascending order and writes their tree, holding one leaf at a time.
class IndexWriter {
 public:
  // Names in `staging` start with `prefix`. References are into the files that data_file() names.
  IndexWriter(Staging& staging, std::string prefix) : staging_(staging), prefix_(std::move(prefix)) {}

  void add(std::string key, std::string inline_value);
  void add(std::string key, const Reference& reference);
  // Returns the size of each file that it wrote, by its name after the prefix.
  std::map<std::string, std::int64_t> finish();

 private:
  struct Pending {
    std::string key;
    std::optional<Reference> reference;
    std::string value;
  };

  void push(Pending entry);
  void close_leaf();

  Staging& staging_;
  std::string prefix_;
  std::vector<Pending> leaf_;
  std::int64_t leaf_bytes_ = 0;
  std::vector<Pending> children_;
  std::vector<Statistics> statistics_;
  std::string nodes_;  // the encoded nodes, which are compressed and therefore small
};

}  // namespace tensorferry::ocdbt
