#include <fmt/format.h>

#include "core/error.h"
#include "core/text.h"
#include "kernel/checksum.h"
#include "store/staging_method.h"

namespace tensorferry {
namespace {

// In a root that is inside the destination: the names that are being moved out, in order, between slashes.
constexpr const char* kMovingFile = ".moving";
constexpr std::int64_t kMaxMovingBytes = 16 * kMiB;

class ByRenaming final : public Staging::Method {
  using Kind = Staging::Kind;
  using Role = Staging::Role;

 public:
  ByRenaming(const Location& given, Kind kind, Role role)
      : Method(given.resolved(), temporary_root(given.resolved()), kind, role) {
    if (role == Role::kGuest) {
      if (root.is_folder()) return;
      throw advise(invalid("this process does not see {}, which another has made", root.shown()),
                   "the processes do not share that file system.");
    }
    if (is_inside_ && !is_vacant(destination)) {
      throw advise(invalid("{} cannot be replaced in one step", given.shown()),
                   "it is a mount point or the working folder.", "give a new folder as the destination");
    }
    claim_ = store_.claim(root.path);
    if (!claim_) throw invalid("another process is writing {}", given.shown());
    if (destination.is_folder()) {
      store_.copy_permissions(destination.path, root.path);
      remove_half_moved();
    }
    if (role == Role::kResumed) return;
    remove_journal();
    for (const Entry& leftover : root.list()) store_.remove((root / leftover.name).path);
  }

  void adopt(const std::string& name) override {
    Method::adopt(name);
    const std::scoped_lock lock(mutex_);
    unsynced_.insert("");
    for (std::size_t end = name.rfind('/'); end != std::string::npos; end = name.rfind('/', end - 1))
      unsynced_.insert(name.substr(0, end));
  }

  void sync() override {
    const std::scoped_lock lock(syncing_);
    sync_names();
    if (!is_root_durable_) sync_above();
    is_root_durable_ = true;
  }

  void commit() override {
    if (role == Role::kGuest) return sync_names();
    if (is_inside_) {
      write_file(root / kMovingFile, bytes_of(fmt::to_string(fmt::join(entries_, "/"))));
      unsynced_.insert("");
    }
    sync_names();
    remove_journal();
    std::shared_ptr<void> old_claim;
    bool root_remains = true;
    if (is_inside_ || kind == Kind::kFile) {
      move_entries();
    } else if (destination.is_folder() && !destination.list().empty()) {
      old_claim = store_.claim(destination.path);
      store_.exchange(root.path, destination.path);
    } else {
      store_.rename(root.path, destination.path);
      root_remains = false;
    }
    // From here the root may hold the old output, which must stay until the new name is durable.
    needs_cleaning = false;
    if (!is_inside_) sync_above();
    if (root_remains) store_.remove(root.path);
  }

  void clean_up() override {
    if (is_inside_) remove_half_moved();
    try {
      remove_journal();
    } catch (const Error&) {
      // A full disk may fail the sync, and then it matters most that the rest goes.
    }
    store_.remove(root.path);
  }

 private:
  void remove_half_moved() {
    const std::set<std::string> names = half_moved(destination);
    if (names.empty()) return;
    for (const Entry& entry : destination.list()) {
      if (names.contains(entry.name)) store_.remove((destination / entry.name).path);
    }
    store_.sync(destination.path);
  }

  void remove_journal() {
    const Location journal = root / kJournalFolder;
    if (!journal.stat()) return;
    store_.remove(journal.path);
    store_.sync(root.path);
  }

  void sync_names() {
    std::set<std::string> folders;
    {
      const std::scoped_lock lock(mutex_);
      folders.swap(unsynced_);
    }
    for (auto folder = folders.rbegin(); folder != folders.rend(); ++folder)
      store_.sync(folder->empty() ? root.path : (root / *folder).path);
  }

  // Any folder above that we could have made may be new: an attempt that was cut leaves it unsynced.
  void sync_above() {
    for (Location folder = root.parent();; folder = folder.parent()) {
      store_.sync(folder.path);
      if (folder.path == "/" || !store_.replaceable(folder.path)) break;
    }
  }

  void move_entries() {
    const Location folder = is_inside_ ? destination : destination.parent();
    if (kind == Kind::kFile) store_.copy_permissions(destination.path, (root / destination.name()).path);
    // An old file beside the destination describes the old destination, so it must go first.
    for (std::size_t i = 1; i < entries_.size(); ++i) store_.remove((folder / entries_[i]).path);
    for (const std::string& name : entries_) {
      if (&name == entries_.data() || &name == &entries_.back()) store_.sync(folder.path);
      store_.rename((root / name).path, (folder / name).path);
    }
    store_.sync(folder.path);
  }

  Store& store_ = *root.store;
  const bool is_inside_ = root.name() == kUnfinishedSuffix;
  std::shared_ptr<void> claim_;
  std::set<std::string> unsynced_;  // folders with new names in them
  std::mutex syncing_;
  bool is_root_durable_ = false;  // guarded by syncing_
};

}  // namespace

Location temporary_root(const Location& destination) {
  const bool is_inside = destination.is_folder() && !destination.store->replaceable(destination.path);
  return {destination.store,
          fmt::format("{}{}{}", destination.path, is_inside ? "/" : "", kUnfinishedSuffix)};
}

std::set<std::string> half_moved(const Location& folder) {
  const Location root = folder / kUnfinishedSuffix;
  if (!(root / kMovingFile).is_file()) return {};
  const std::vector<std::string> names = split((root / kMovingFile).read(kMaxMovingBytes), '/');
  if (!stays_inside(names.back()) || !(root / names.back()).stat()) return {};
  return {names.begin(), names.end()};
}

std::unique_ptr<Staging::Method> stage_by_renaming(const Location& destination, Staging::Kind kind,
                                                   Staging::Role role) {
  return std::make_unique<ByRenaming>(destination, kind, role);
}

}  // namespace tensorferry
