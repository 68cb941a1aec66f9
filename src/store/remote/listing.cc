#include "store/remote/listing.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "store/remote/download.h"

namespace tensorferry::remote {
namespace {

// A bucket allows 1,024 bytes.
constexpr std::size_t kMaxNameBytes = 4096;

}  // namespace

void Listing::add(std::string_view name, std::int64_t size, const std::string& tag) {
  if (name.size() > kMaxNameBytes) {
    throw invalid("a name in {} is {} bytes long, and the limit is {}", printable(top_), name.size(),
                  kMaxNameBytes);
  }
  const bool is_folder = name.ends_with('/');
  if (is_folder) name.remove_suffix(1);
  if (!stays_inside(name)) return;
  std::string path = top_;
  for (const std::string& part : split(name, '/')) {
    std::optional<File>& file = folders_[path][part];
    path += "/" + part;
    if (!is_folder && path.size() == top_.size() + 1 + name.size()) file = {size, tag};
  }
  if (is_folder) folders_[path];
}

std::optional<Entry> Listing::stat(const std::string& path) const {
  const std::size_t slash = path.rfind('/');
  const std::string name = path.substr(slash + 1);
  if (folders_.contains(path)) return Entry{name, true};
  const auto folder = folders_.find(path.substr(0, slash));
  if (folder == folders_.end() || !folder->second.contains(name)) return std::nullopt;
  const std::optional<File>& file = folder->second.at(name);
  return file ? std::optional(tagged_file(name, file->size, file->tag)) : std::nullopt;
}

std::vector<Entry> Listing::list(const std::string& folder) const {
  const auto found = folders_.find(folder);
  if (found == folders_.end()) throw no_such_folder(folder);
  std::vector<Entry> entries;
  for (const auto& [name, file] : found->second) {
    const bool is_folder = folders_.contains(fmt::format("{}/{}", folder, name));
    entries.push_back(file && !is_folder ? tagged_file(name, file->size, file->tag) : Entry{name, true});
  }
  return entries;
}

std::vector<Entry> Listing::list_files(const std::string& folder) const {
  std::vector<Entry> files;
  for (auto at = folders_.lower_bound(folder); at != folders_.end() && at->first.starts_with(folder); ++at) {
    const std::string below = at->first.substr(folder.size()) + "/";
    if (!below.starts_with('/')) continue;
    for (const auto& [name, file] : at->second) {
      if (file) files.push_back(tagged_file(below.substr(1) + name, file->size, file->tag));
    }
  }
  std::ranges::sort(files, {}, &Entry::name);
  return files;
}

Error no_such_folder(const std::string& folder) {
  return io_error("cannot list {}: there is no such folder", printable(folder));
}

}  // namespace tensorferry::remote
