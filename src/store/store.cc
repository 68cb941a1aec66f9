#include "store/store.h"

#include <algorithm>
#include <filesystem>

#include "core/error.h"
#include "core/text.h"

namespace tensorferry {
namespace {

Error not_allowed(std::string_view action, const std::string& path) {
  return invalid("cannot {} {}: its store does not allow that", action, printable(path));
}

std::vector<Entry> list_if_present(Store& store, const std::string& folder) {
  constexpr int kTries = 3;
  for (int tries = 1;; ++tries) {
    try {
      return store.list(folder);
    } catch (const Error& error) {
      if (tries == kTries || error.kind() == Error::Kind::kCancelled) throw;
      if (!store.stat(folder).value_or(Entry()).is_folder) return {};
    }
  }
}

void add_files(Store& store, const std::string& folder, const std::string& prefix,
               std::vector<Entry>& files) {
  for (Entry& entry : list_if_present(store, folder)) {
    // Only root may list the lost+found of a fresh disk.
    if (entry.is_folder && entry.name == kLostAndFound && prefix.empty()) continue;
    const std::string path = (folder == "/" ? "" : folder) + "/" + entry.name;
    entry.name.insert(0, prefix);
    if (entry.is_folder && !entry.is_link) {
      add_files(store, path, entry.name + "/", files);
    } else {
      files.push_back(std::move(entry));
    }
  }
}

}  // namespace

bool stays_inside(std::string_view name) {
  const auto leaves = [](const std::string& part) { return part.empty() || part == "." || part == ".."; };
  return name.find('\0') == std::string_view::npos && std::ranges::none_of(split(name, '/'), leaves);
}

int requests_in_flight(const Location& where) {
  const Store::Traits traits = where.store->traits();
  return traits.is_remote ? traits.concurrency : 1;
}

Error changed_while_read(const std::string& path) {
  return io_error("{} changed while it was being read", printable(path));
}

Error removed_while_read(const std::string& path) {
  return io_error("{} was removed while it was being read", printable(path));
}

std::vector<Entry> list_if_present(const Location& folder) {
  return list_if_present(*folder.store, folder.path);
}

bool is_same_file(const Entry& a, const Entry& b) {
  return a.is_link == b.is_link && (a.is_link || (a.size == b.size && a.version == b.version));
}

std::vector<Entry> Store::list_files(const std::string& folder) {
  std::vector<Entry> files;
  add_files(*this, folder, "", files);
  std::ranges::sort(files, {}, &Entry::name);
  return files;
}

std::unique_ptr<OutputFile> Store::create_if(
    const std::string& path, std::int64_t /*size*/, bool /*joins*/,
    Approval /*approve*/) {  // NOLINT(performance-unnecessary-value-param)
  throw not_allowed("write", path);
}

bool Store::compare_and_swap(const std::string& path, const std::optional<std::string>& /*expected*/,
                             const std::optional<std::string>& /*wanted*/) {
  throw not_allowed("write", path);
}

bool Store::move_file(const std::string& from, const std::string& /*to*/, const Approval& /*approve*/) {
  throw not_allowed("move", from);
}

void Store::remove_files(const std::string& folder, std::span<const Entry> /*files*/) {
  throw not_allowed("remove", folder);
}

Renamed Store::rename(const std::string& /*from*/, const std::string& /*to*/) {
  return Renamed::kUnsupported;
}

Renamed Store::exchange(const std::string& /*a*/, const std::string& /*b*/) { return Renamed::kUnsupported; }

std::shared_ptr<void> Store::lock(const std::string& file) { throw not_allowed("lock", file); }

std::unique_ptr<InputFile> Store::open_unchanged(const std::string& path, const Entry& seen) {
  std::unique_ptr<InputFile> file = open(path);
  if (!file) throw removed_while_read(path);
  if (file->entry().version != seen.version) throw changed_while_read(path);
  return file;
}

Location Location::operator/(std::string_view name) const {
  if (!stays_inside(name)) throw invalid("the name '{}' would lead outside {}", printable(name), shown());
  return {store, fmt::format("{}{}{}", path, path.ends_with('/') ? "" : "/", name)};
}

Location Location::parent() const {
  if (path == store->root()) return *this;
  const std::string own = name();
  const std::filesystem::path full = own == "." || own == ".." ? store->resolve(path) : path;
  return {store, full.has_parent_path() ? full.parent_path().string() : "."};
}

std::string Location::name() const { return path.substr(path.rfind('/') + 1); }

std::string Location::shown() const { return printable(path); }

Store::Traits Location::traits() const {
  Store::Traits traits = store->traits();
  if (traits.renames && store->is_memory(nearest_existing().path)) traits.concurrency = 0;
  return traits;
}

bool Location::is_file() const {
  const std::optional<Entry> entry = stat();
  return entry && !entry->is_folder;
}

bool Location::is_folder() const {
  const std::optional<Entry> entry = stat();
  return entry && entry->is_folder;
}

std::unique_ptr<InputFile> Location::open() const {
  std::unique_ptr<InputFile> file = store->open(path);
  if (!file) throw damaged("{} is missing", shown());
  return file;
}

std::string Location::read(std::int64_t limit) const {
  const std::unique_ptr<InputFile> file = open();
  const std::int64_t size = file->entry().size;
  if (size > limit) {
    throw invalid("{} is {} long, and the limit for such a file is {}", shown(), format_bytes(size),
                  format_bytes(limit));
  }
  std::string text;
  text.reserve(size + kReadSlack);
  text.resize(size);
  file->read(0, std::as_writable_bytes(std::span(text)));
  return text;
}

Location Location::snapshot(bool at_any_cost) const {
  std::shared_ptr<Store> listed = store->snapshot(path, at_any_cost);
  return {listed ? listed : store, path};
}

Location Location::nearest_existing() const {
  Location folder = *this;
  while (!folder.stat()) folder = folder.parent();
  return folder;
}

}  // namespace tensorferry
