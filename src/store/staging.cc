#include "store/staging.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/error.h"
#include "core/text.h"

namespace tensorferry {
namespace {

// In a root that is inside the destination: the names that are being moved out, in order, between slashes.
constexpr const char* kMovingFile = ".moving";
constexpr std::int64_t kMaxMovingBytes = 16 << 20;

// The names that an attempt was moving into `folder` when it was cut. None if it had moved them all.
std::set<std::string> half_moved(const Location& folder) {
  const Location root = folder / std::string(kUnfinishedSuffix);
  if (!(root / kMovingFile).is_file()) return {};
  const std::vector<std::string> names = split((root / kMovingFile).read(kMaxMovingBytes), '/');
  if (names.back().empty() || !(root / names.back()).stat()) return {};
  return {names.begin(), names.end()};
}

void remove_half_moved(const Location& folder) {
  const std::set<std::string> names = half_moved(folder);
  if (names.empty()) return;
  for (const Entry& entry : folder.list()) {
    if (names.contains(entry.name)) folder.store->remove((folder / entry.name).path);
  }
  folder.store->sync(folder.path);
}

}  // namespace

bool is_vacant(const Location& folder) {
  const std::set<std::string> leftovers = half_moved(folder);
  return std::ranges::all_of(folder.list(), [&](const Entry& entry) {
    return entry.name == kUnfinishedSuffix || entry.name == "lost+found" || leftovers.contains(entry.name);
  });
}

Staging::Staging(const Location& destination, Kind kind)
    : destination_(destination.resolved()), kind_(kind), root_(destination_) {
  Store& store = *root_.store;
  const bool is_folder = destination_.is_folder();
  const bool is_taken = is_folder ? !is_vacant(destination_) : destination_.is_file();
  inside_ = store.traits().renames && is_folder && !store.replaceable(destination_.path);
  if (is_taken && (inside_ || !store.traits().renames)) {
    throw advise(invalid("{} cannot be replaced in one step", destination.shown()),
                 "it is a mount point, the working folder, or in a store without rename.",
                 "give a new folder as the destination");
  }
  if (!store.traits().renames) {
    if (kind == Kind::kFile) root_ = destination_.parent();
    return;
  }
  root_.path += fmt::format("{}{}", inside_ ? "/" : "", kUnfinishedSuffix);
  if (kind == Kind::kGuest) {
    if (root_.is_folder()) return;
    throw advise(invalid("this process does not see {}, which another has made", root_.shown()),
                 "the processes do not share that file system.");
  }
  claim_ = store.claim(root_.path);
  if (!claim_) throw invalid("another process is writing {}", destination.shown());
  if (is_folder) remove_half_moved(destination_);
  for (const Entry& leftover : root_.list()) store.remove((root_ / leftover.name).path);
}

Staging::~Staging() {
  try {
    if (inside_ && !committed_) remove_half_moved(destination_);
    if (claim_ && !committed_) root_.store->remove(root_.path);
    if (claim_ || committed_ || kind_ == Kind::kGuest) return;
    for (const std::string& name : entries_) root_.store->remove((root_ / name).path);
  } catch (const std::exception&) {
    // What is left does not look finished, and the error that brought us here matters more.
  }
}

std::unique_ptr<OutputFile> Staging::create(const std::string& name, std::int64_t size) {
  const Location file = root_ / name;
  {
    const std::scoped_lock lock(mutex_);
    bool is_new_entry = true;
    for (std::size_t end = name.rfind('/'); end != std::string::npos; end = name.rfind('/', end - 1)) {
      is_new_entry = folders_.insert(name.substr(0, end)).second;
    }
    if (is_new_entry) entries_.push_back(name.substr(0, name.find('/')));
  }
  return file.store->create(file.path, size);
}

void Staging::put(const std::string& name, Bytes content) {
  const std::unique_ptr<OutputFile> file = create(name, std::ssize(content));
  file->write(0, content);
  file->finish();
}

void Staging::move_entries() {
  Store& store = *root_.store;
  const Location folder = inside_ ? destination_ : destination_.parent();
  // An old file beside the destination describes the old destination, so it must go first.
  for (std::size_t i = 1; i < entries_.size(); ++i) store.remove((folder / entries_[i]).path);
  for (const std::string& name : entries_) {
    if (&name == entries_.data() || &name == &entries_.back()) store.sync(folder.path);
    store.rename((root_ / name).path, (folder / name).path);
  }
  store.sync(folder.path);
}

void Staging::commit() {
  Store& store = *root_.store;
  if (!store.traits().renames) {
    committed_ = true;
    return;
  }
  if (inside_) {
    put(kMovingFile, fmt::to_string(fmt::join(entries_, "/")));
    entries_.pop_back();
  }
  for (const std::string& folder : folders_) store.sync((root_ / folder).path);
  store.sync(root_.path);
  if (kind_ == Kind::kGuest) return;
  std::shared_ptr<void> old_claim;
  bool root_remains = true;
  if (inside_ || kind_ == Kind::kFile) {
    move_entries();
  } else if (destination_.is_folder() && !destination_.list().empty()) {
    old_claim = store.claim(destination_.path);
    store.exchange(root_.path, destination_.path);
  } else {
    store.rename(root_.path, destination_.path);
    root_remains = false;
  }
  // From here the root may hold the old output, which must stay until the new name is durable.
  committed_ = true;
  // Any folder above that we could have made may be new: an attempt that was cut leaves it unsynced.
  for (Location folder = destination_.parent(); !inside_; folder = folder.parent()) {
    store.sync(folder.path);
    if (folder.path == "/" || !store.replaceable(folder.path)) break;
  }
  if (root_remains) store.remove(root_.path);
}

}  // namespace tensorferry
