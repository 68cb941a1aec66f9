#include "store/remote/listing.h"

#include "core/error.h"
#include "core/text.h"

namespace tensorferry::remote {
namespace {

// A bucket allows 1,024.
constexpr std::size_t kMaxNameBytes = 4096;

}  // namespace

void Listing::add(std::string_view name, std::int64_t size, std::uint64_t version) {
  if (name.size() > kMaxNameBytes) {
    throw invalid("a name in {} is {} bytes long, and the limit is {}", printable(top_), name.size(),
                  kMaxNameBytes);
  }
  const bool is_folder = name.ends_with('/');
  if (is_folder) name.remove_suffix(1);
  if (!stays_inside(name)) return;
  std::string path = top_;
  for (const std::string& part : split(name, '/')) {
    folders_[path].try_emplace(part, File{size, version});
    path += "/" + part;
  }
  if (is_folder) folders_[path];
}

std::optional<Entry> Listing::stat(const std::string& path) const {
  const std::size_t slash = path.rfind('/');
  const std::string name = path.substr(slash + 1);
  if (folders_.contains(path)) return Entry{name, true};
  const auto folder = folders_.find(path.substr(0, slash));
  if (folder == folders_.end() || !folder->second.contains(name)) return std::nullopt;
  const File& file = folder->second.at(name);
  return Entry{name, false, file.size, file.version};
}

std::vector<Entry> Listing::list(const std::string& folder) const {
  const auto found = folders_.find(folder);
  if (found == folders_.end()) throw no_such_folder(folder);
  std::vector<Entry> entries;
  for (const auto& [name, file] : found->second) {
    const bool is_folder = folders_.contains(fmt::format("{}/{}", folder, name));
    entries.push_back(is_folder ? Entry{name, true} : Entry{name, false, file.size, file.version});
  }
  return entries;
}

Error no_such_folder(const std::string& folder) {
  return {Error::Kind::kIo, fmt::format("cannot list {}: there is no such folder", printable(folder))};
}

}  // namespace tensorferry::remote
