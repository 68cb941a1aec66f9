#include "store/staging.h"

#include <fmt/format.h>

#include <algorithm>
#include <random>

#include "core/error.h"
#include "core/parallel.h"
#include "core/text.h"

namespace tensorferry {
namespace {

// In a root that is inside the destination: the names that are being moved out, in order, between slashes.
constexpr const char* kMovingFile = ".moving";
constexpr std::int64_t kMaxMovingBytes = 16 << 20;
constexpr const char* kJournalFolder = ".orbax-checkpoint-tmp-journal";
// In the journal of a single file in a bucket: the version of the file that it is to replace.
constexpr const char* kReplacedFile = "replaced";
// What the name of the file beside a single one adds to it.
constexpr const char* kSidecarEnding = ".tensorferry.json";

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

Location flag_of(const Location& folder) { return folder / std::string(kUnfinishedSuffix); }

void write_file(const Location& file, Bytes content) {
  const std::unique_ptr<OutputFile> output = file.store->create(file.path, std::ssize(content));
  output->write(0, content);
  output->finish();
}

std::string version_text(const Location& file) {
  return std::to_string(file.stat().value_or(Entry()).version);
}

Location root_for(const Location& destination, Staging::Kind kind) {
  Location root = destination.resolved();
  if (!root.store->traits().renames) return kind == Staging::Kind::kFile ? root.parent() : root;
  const bool inside = root.is_folder() && !root.store->replaceable(root.path);
  root.path += fmt::format("{}{}", inside ? "/" : "", kUnfinishedSuffix);
  return root;
}

// Removes all but the flag. What vouches for other files goes before them.
void clear_flagged(const Location& folder) {
  std::vector<Entry> entries = folder.list();
  for (const char* first : {kJournalFolder, kCommitMarker}) {
    if (std::erase_if(entries, [&](const Entry& entry) { return entry.name == first; }) > 0)
      folder.store->remove((folder / first).path);
  }
  folder.store->drop_uploads(folder.path);
  parallel_for(entries.size(), folder.store->traits().concurrency, [&](std::size_t i) {
    if (entries[i].name != kUnfinishedSuffix) folder.store->remove((folder / entries[i].name).path);
  });
}

}  // namespace

bool is_vacant(const Location& folder) {
  if (!folder.store->traits().renames && is_flagged(folder)) return true;
  const std::set<std::string> leftovers = half_moved(folder);
  return std::ranges::all_of(folder.list(), [&](const Entry& entry) {
    return entry.name == kUnfinishedSuffix || entry.name == "lost+found" || leftovers.contains(entry.name);
  });
}

bool is_flagged(const Location& folder) { return flag_of(folder).is_file(); }

void discard(const Location& folder) {
  if (!is_flagged(folder)) write_file(flag_of(folder), {});
  clear_flagged(folder);
  folder.store->remove(folder.path);
}

Location Staging::journal_folder(const Location& destination, Kind kind) {
  Location root = root_for(destination, kind);
  if (root.store->traits().renames || kind == Kind::kFolder) return root / kJournalFolder;
  return {root.store, destination.resolved().path + kJournalFolder};
}

Staging::Staging(const Location& destination, Kind kind, Role role)
    : destination_(destination.resolved()), kind_(kind), role_(role), root_(root_for(destination, kind)) {
  Store& store = *root_.store;
  if (!store.traits().renames) {
    begin_in_place();
    return;
  }
  inside_ = root_.name() == kUnfinishedSuffix;
  if (inside_ && role != Role::kGuest && !is_vacant(destination_)) {
    throw advise(invalid("{} cannot be replaced in one step", destination.shown()),
                 "it is a mount point or the working folder.", "give a new folder as the destination");
  }
  if (role == Role::kGuest) {
    if (root_.is_folder()) return;
    throw advise(invalid("this process does not see {}, which another has made", root_.shown()),
                 "the processes do not share that file system.");
  }
  claim_ = store.claim(root_.path);
  if (!claim_) throw invalid("another process is writing {}", destination.shown());
  if (destination_.is_folder()) remove_half_moved(destination_);
  if (role == Role::kResumed) return;
  remove_journal();
  for (const Entry& leftover : root_.list()) store.remove((root_ / leftover.name).path);
}

void Staging::remove_journal() {
  if (!root_.store->traits().renames) return root_.store->remove(journal_folder(destination_, kind_).path);
  const Location journal = root_ / kJournalFolder;
  if (!journal.stat()) return;
  root_.store->remove(journal.path);
  root_.store->sync(root_.path);
}

void Staging::begin_in_place() {
  if (role_ == Role::kGuest) return;
  if (kind_ == Kind::kFile) {
    // The file itself is replaced in one step, and its old checksums must not outlive it.
    keeps_ = destination_.is_file();
    if (role_ == Role::kFresh) remove_journal();
    if (role_ == Role::kFresh && keeps_) {
      const std::string version = version_text(destination_);
      write_file(journal_folder(destination_, kind_) / kReplacedFile, std::as_bytes(std::span(version)));
    }
    root_.store->remove(destination_.path + kSidecarEnding);
    return;
  }
  std::random_device random;
  flag_ = fmt::format("{:08x}{:08x}", random(), random());
  write_file(flag_of(root_), std::as_bytes(std::span(flag_)));
  if (role_ == Role::kFresh) clear_flagged(root_);
}

// A bucket has no locks. Two attempts may each have written over the other's files, so neither may finish.
void Staging::require_own_flag() {
  const std::unique_ptr<InputFile> file = root_.store->open(flag_of(root_).path);
  std::string found(file && file->entry().size == std::ssize(flag_) ? flag_.size() : 0, ' ');
  if (!found.empty()) file->read(0, std::as_writable_bytes(std::span(found)));
  if (found == flag_) return;
  keeps_ = true;
  write_file(flag_of(root_), {});
  for (auto marker = markers_.rbegin(); marker != markers_.rend(); ++marker)
    root_.store->remove((root_ / *marker).path);
  throw advise(invalid("another process has written to {} at the same time", root_.shown()), {},
               "make sure that only one is running, and run it again");
}

void Staging::commit_in_place() {
  if (role_ == Role::kGuest) return;
  if (kind_ == Kind::kFolder) require_own_flag();
  if (kind_ == Kind::kFile && role_ == Role::kResumed) {
    // With its upload gone, an old file of the same size was taken for the new one.
    const Location replaced = journal_folder(destination_, kind_) / kReplacedFile;
    if (replaced.is_file() && replaced.read(kKiB) == version_text(destination_)) {
      root_.store->remove(destination_.path + kSidecarEnding);
      remove_journal();
      throw advise(Error(Error::Kind::kIo, fmt::format("{} is still the old file", destination_.shown())),
                   "the bucket has dropped the unfinished upload of the new one.",
                   "run it again with --overwrite, which starts anew");
    }
  }
  for (const std::string& marker : markers_) write_file(root_ / marker, {});
  remove_journal();
  if (kind_ == Kind::kFolder) root_.store->remove(flag_of(root_).path);
  committed_ = true;
}

void Staging::clean_up() {
  if (inside_) remove_half_moved(destination_);
  if (claim_) {
    try {
      remove_journal();
    } catch (const Error&) {
      // A full disk may fail the sync, and then it matters most that the rest goes.
    }
    root_.store->remove(root_.path);
  } else if (kind_ == Kind::kFolder) {
    require_own_flag();
    discard(root_);
  } else {
    remove_journal();
    root_.store->drop_uploads(destination_.path);
    for (const std::string& name : entries_) root_.store->remove((root_ / name).path);
  }
}

Staging::~Staging() {
  try {
    if (!committed_ && !keeps_ && role_ != Role::kGuest) clean_up();
  } catch (const std::exception&) {
    // What is left does not look finished, and the error that brought us here matters more.
  }
}

void Staging::adopt(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  unsynced_.insert("");
  for (std::size_t end = name.rfind('/'); end != std::string::npos; end = name.rfind('/', end - 1))
    unsynced_.insert(name.substr(0, end));
  const std::string entry = name.substr(0, name.find('/'));
  if (known_entries_.insert(entry).second) entries_.push_back(entry);
}

// A name is adopted once it exists, or a sync() on another thread might tick its folder off too early.
std::unique_ptr<OutputFile> Staging::create(const std::string& name, std::int64_t size) {
  std::unique_ptr<OutputFile> file = root_.store->create((root_ / name).path, size);
  adopt(name);
  return file;
}

std::unique_ptr<OutputFile> Staging::join(const std::string& name, std::int64_t size) {
  std::unique_ptr<OutputFile> file = root_.store->join((root_ / name).path, size);
  adopt(name);
  return file;
}

void Staging::put(const std::string& name, Bytes content) {
  const Location file = root_ / name;
  if (!file.store->traits().renames && file.name() == kCommitMarker) {
    const std::scoped_lock lock(mutex_);
    markers_.push_back(name);
    return;
  }
  write_file(file, content);
  adopt(name);
}

void Staging::sync_names() {
  std::set<std::string> folders;
  {
    const std::scoped_lock lock(mutex_);
    folders.swap(unsynced_);
  }
  for (auto folder = folders.rbegin(); folder != folders.rend(); ++folder)
    root_.store->sync(folder->empty() ? root_.path : (root_ / *folder).path);
}

// Any folder above that we could have made may be new: an attempt that was cut leaves it unsynced.
void Staging::sync_above() {
  for (Location folder = root_.parent();; folder = folder.parent()) {
    root_.store->sync(folder.path);
    if (folder.path == "/" || !root_.store->replaceable(folder.path)) break;
  }
}

void Staging::sync() {
  if (!root_.store->traits().renames) return;
  const std::scoped_lock lock(syncing_);
  sync_names();
  if (!root_is_durable_) sync_above();
  root_is_durable_ = true;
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
  if (!store.traits().renames) return commit_in_place();
  if (inside_ && role_ != Role::kGuest) {
    put(kMovingFile, fmt::to_string(fmt::join(entries_, "/")));
    entries_.pop_back();
  }
  sync_names();
  if (role_ == Role::kGuest) return;
  remove_journal();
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
  if (!inside_) sync_above();
  if (root_remains) store.remove(root_.path);
}

}  // namespace tensorferry
