// Holds the folders that a flat list of files implies.
#pragma once
#include <map>

#include "store/store.h"

namespace tensorferry::remote {

class Listing {
 public:
  explicit Listing(std::string top) : top_(std::move(top)) { folders_[top_]; }

  // Adds a file. `name` is relative to the top. A name that ends in a slash is a folder, and one that no path
  // could spell is left out.
  void add(std::string_view name, std::int64_t size, const std::string& tag);

  [[nodiscard]] bool covers(const std::string& path) const { return (path + "/").starts_with(top_ + "/"); }
  [[nodiscard]] std::optional<Entry> stat(const std::string& path) const;
  [[nodiscard]] std::vector<Entry> list(const std::string& folder) const;
  [[nodiscard]] std::vector<Entry> list_files(const std::string& folder) const;  // see Store::list_files()

 private:
  struct File {
    std::int64_t size;
    std::string tag;
  };

  std::string top_;
  // Maps each folder to the names in it. A subfolder's name has no File, unless an object has the same name.
  std::map<std::string, std::map<std::string, std::optional<File>>> folders_;
};

[[nodiscard]] Error no_such_folder(const std::string& folder);

}  // namespace tensorferry::remote
