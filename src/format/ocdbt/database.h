// Reads and writes the index of an OCDBT database in a folder.
#pragma once
#include "format/key_value.h"
#include "format/ocdbt/codec.h"
#include "store/staging.h"

namespace tensorferry::ocdbt {

inline constexpr const char* kManifestFile = "manifest.ocdbt";

// Reads the whole tree of the last version. Inline values past `inline_memory` bytes go to a temporary file.
[[nodiscard]] std::shared_ptr<const KeyValues> open_database(const Location& folder,
                                                             std::int64_t inline_memory);

// Takes keys in ascending order and writes their tree, holding one leaf at a time.
class IndexWriter {
 public:
  // Names in `staging` start with `prefix`. References are into the files that data_file() names.
  IndexWriter(Staging& staging, std::string prefix) : staging_(staging), prefix_(std::move(prefix)) {}

  [[nodiscard]] static std::string data_file(std::size_t number);

  void add(std::string key, std::string inline_value);
  void add(std::string key, const Reference& reference);
  void finish();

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
  std::string nodes_;  // compressed, and so small
};

}  // namespace tensorferry::ocdbt
