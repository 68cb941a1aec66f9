#include <algorithm>
#include <random>

#include "core/error.h"
#include "core/parallel.h"
#include "kernel/checksum.h"
#include "store/staging_method.h"

namespace tensorferry {
namespace {

// In the journal of a single file: the version of the file that it is to replace.
constexpr const char* kReplacedFile = "replaced";
// What the name of the file beside a single one adds to it.
constexpr const char* kSidecarEnding = ".tensorferry.json";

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

class FolderInPlace final : public Staging::Method {
 public:
  FolderInPlace(const Location& folder, Staging::Role role)
      : Method(folder, folder, Staging::Kind::kFolder, role) {
    if (role == Staging::Role::kGuest) return;
    std::random_device random;
    token_ = fmt::format("{:08x}{:08x}", random(), random());
    write_file(flag_, bytes_of(token_));
    if (role == Staging::Role::kFresh) clear_flagged(root);
  }

  bool holds_back(const std::string& name) override {
    if ((root / name).name() != kCommitMarker) return false;
    const std::scoped_lock lock(mutex_);
    markers_.push_back(name);
    return true;
  }

  void commit() override {
    if (role == Staging::Role::kGuest) return;
    require_own_flag();
    // Side by side, as each takes two round trips.
    parallel_for(2, root.store->traits().concurrency, [&](std::size_t i) {
      if (i == 1) return root.store->remove((root / kJournalFolder).path);
      for (const std::string& marker : markers_) write_file(root / marker, {});
    });
    root.store->remove(flag_.path);
    needs_cleaning = false;
  }

  void clean_up() override {
    require_own_flag();
    discard(root);
  }

 private:
  // A bucket has no locks. Two attempts may each have written over the other's files, so neither may finish.
  void require_own_flag() {
    const std::unique_ptr<InputFile> file = root.store->open(flag_.path);
    std::string found(file && file->entry().size == std::ssize(token_) ? token_.size() : 0, ' ');
    if (!found.empty()) file->read(0, std::as_writable_bytes(std::span(found)));
    if (found == token_) return;
    needs_cleaning = false;
    write_file(flag_, {});
    for (auto marker = markers_.rbegin(); marker != markers_.rend(); ++marker)
      root.store->remove((root / *marker).path);
    throw advise(invalid("another process has written to {} at the same time", root.shown()), {},
                 "make sure that only one is running, and run it again");
  }

  const Location flag_ = root / kUnfinishedSuffix;
  std::string token_;                 // what this attempt wrote into the flag
  std::vector<std::string> markers_;  // held back, in their order
};

// The file itself is replaced in one step, and its old checksums must not outlive it.
class FileInPlace final : public Staging::Method {
 public:
  FileInPlace(const Location& file, Staging::Role role)
      : Method(file, file.parent(), Staging::Kind::kFile, role) {
    if (role == Staging::Role::kGuest) return;
    const bool replaces = file.is_file();
    needs_cleaning = !replaces;
    if (role == Staging::Role::kFresh) {
      root.store->remove(journal_.path);
      if (replaces) write_file(journal_ / kReplacedFile, bytes_of(version()));
    }
    root.store->remove(file.path + kSidecarEnding);
  }

  void commit() override {
    if (role == Staging::Role::kGuest) return;
    // With its upload gone, an old file of the same size was taken for the new one.
    const Location replaced = journal_ / kReplacedFile;
    const bool is_old =
        role == Staging::Role::kResumed && replaced.is_file() && replaced.read(kKiB) == version();
    if (is_old) root.store->remove(destination.path + kSidecarEnding);
    root.store->remove(journal_.path);
    needs_cleaning = false;
    if (!is_old) return;
    throw advise(Error(Error::Kind::kIo, fmt::format("{} is still the old file", destination.shown())),
                 "the bucket has dropped the unfinished upload of the new one.",
                 "run it again with --overwrite, which starts anew");
  }

  void clean_up() override {
    root.store->remove(journal_.path);
    root.store->drop_uploads(destination.path);
    for (const std::string& name : entries_) root.store->remove((root / name).path);
  }

 private:
  [[nodiscard]] std::string version() const {
    return std::to_string(destination.stat().value_or(Entry()).version);
  }

  const Location journal_ = Staging::journal_folder(destination, kind);
};

}  // namespace

bool is_flagged(const Location& folder) { return (folder / kUnfinishedSuffix).is_file(); }

void discard(const Location& folder) {
  if (!is_flagged(folder)) write_file(folder / kUnfinishedSuffix, {});
  clear_flagged(folder);
  folder.store->remove(folder.path);
}

std::unique_ptr<Staging::Method> stage_in_place(const Location& destination, Staging::Kind kind,
                                                Staging::Role role) {
  if (kind == Staging::Kind::kFile) return std::make_unique<FileInPlace>(destination.resolved(), role);
  return std::make_unique<FolderInPlace>(destination.resolved(), role);
}

}  // namespace tensorferry
