#include "format/key_value.h"

#include <algorithm>
#include <set>

namespace tensorferry {

FolderValues::FolderValues(Location folder, const std::string& below) : folder_(std::move(folder)) {
  std::vector<std::string> unlisted{below};
  std::set<std::string> followed;
  while (!unlisted.empty()) {
    const std::string prefix = std::move(unlisted.back());
    unlisted.pop_back();
    for (const Entry& entry : (prefix.empty() ? folder_ : folder_ / prefix).list_files()) {
      std::string key = prefix.empty() ? entry.name : prefix + "/" + entry.name;
      if (entry.is_folder) {
        // Links may form a cycle.
        if (followed.insert((folder_ / key).resolved().path).second) unlisted.push_back(std::move(key));
      } else if (!entry.is_link || (folder_ / key).stat()) {
        files_.push_back({std::move(key), entry.size, entry.version});
      }
    }
  }
  std::ranges::sort(files_, {}, &File::key);
}

std::optional<Extent> FolderValues::find(const std::string& key) const {
  const auto file = std::ranges::lower_bound(files_, key, {}, &File::key);
  if (file == files_.end() || file->key != key) return std::nullopt;
  const Entry seen{.size = file->size, .version = file->version};
  return Extent{std::make_shared<FileRef>(folder_ / key, seen), 0, file->size};
}

}  // namespace tensorferry
