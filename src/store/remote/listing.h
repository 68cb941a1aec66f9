// The folders that a flat list of files implies.
#pragma once
#include <map>

#include "store/store.h"

namespace tensorferry::remote {

class Listing {
 public:
  explicit Listing(std::string top) : top_(std::move(top)) { folders_[top_]; }

  // `name` is relative to the top. One that ends in a slash is a folder, and one that no path could spell is
  // left out.
  void add(std::string_view name, std::int64_t size, std::uint64_t version);

  [[nodiscard]] bool covers(const std::string& path) const { return (path + "/").starts_with(top_ + "/"); }
  [[nodiscard]] std::optional<Entry> stat(const std::string& path) const;
  [[nodiscard]] std::vector<Entry> list(const std::string& folder) const;

 private:
  struct File {
    std::int64_t size;
    std::uint64_t version;
  };

  std::string top_;
  std::map<std::string, std::map<std::string, File>> folders_;  // the names in each, those of folders too
};

[[nodiscard]] Error no_such_folder(const std::string& folder);

}  // namespace tensorferry::remote
