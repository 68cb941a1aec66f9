#include "store/lazy_snapshot.h"

#include <algorithm>
#include <mutex>

#include "core/error.h"
#include "core/text.h"
#include "store/extent.h"

namespace tensorferry {
namespace {

// A file that no listing has shown. Why a read of it fails is found out afterwards.
class AssumedFile final : public InputFile {
 public:
  AssumedFile(std::unique_ptr<InputFile> file, std::function<void()> diagnose)
      : file_(std::move(file)), diagnose_(std::move(diagnose)) {}

  [[nodiscard]] const Entry& entry() const override { return file_->entry(); }

  void read(std::int64_t offset, MutableBytes out) const override try {
    file_->read(offset, out);
  } catch (const Error& error) {
    if (error.kind() == Error::Kind::kIo) diagnose_();
    throw;
  }

  [[nodiscard]] std::unique_ptr<InputFile> stream(std::int64_t offset, std::int64_t length) const override {
    std::unique_ptr<InputFile> view = file_->stream(offset, length);
    return view ? std::make_unique<AssumedFile>(std::move(view), diagnose_) : nullptr;
  }

 private:
  std::unique_ptr<InputFile> file_;
  std::function<void()> diagnose_;
};

class LazySnapshot final : public Store {
 public:
  explicit LazySnapshot(Location top) : live_(std::move(top.store)), top_(std::move(top.path)) {}

  void assume(const std::string& folder, std::vector<Entry> files, std::function<void()> require_unchanged) {
    const std::scoped_lock lock(mutex_);
    folders_.try_emplace(folder, Folder{std::move(files), std::move(require_unchanged)});
  }

  [[nodiscard]] Traits traits() const override { return live_->traits(); }

  std::optional<Entry> stat(const std::string& path) override {
    if (path == top_ && !folder_at(top_).entries.empty()) return Entry{Location{live_, path}.name(), true};
    if (!is_below_top(path)) return live_->stat(path);
    const Location file{live_, path};
    const std::string folder = file.parent().path;
    if (!stat(folder).value_or(Entry()).is_folder) return std::nullopt;
    const std::vector<Entry>& entries = folder_at(folder).entries;
    const auto entry = std::ranges::lower_bound(entries, file.name(), {}, &Entry::name);
    return entry != entries.end() && entry->name == file.name() ? std::optional(*entry) : std::nullopt;
  }

  std::vector<Entry> list(const std::string& folder) override {
    const bool is_known =
        (folder == top_ || is_below_top(folder)) && stat(folder).value_or(Entry()).is_folder;
    return is_known ? folder_at(folder).entries : live_->list(folder);
  }

  std::vector<Entry> list_files(const std::string& folder) override { return live_->list_files(folder); }

  std::unique_ptr<InputFile> open(const std::string& path) override {
    const std::optional<Entry> entry = stat(path);
    if (entry && entry->is_folder) throw invalid("{} is not a regular file", printable(path));
    return entry ? open_unchanged(path, *entry) : nullptr;
  }

  std::unique_ptr<InputFile> open_unchanged(const std::string& path, const Entry& seen) override {
    std::unique_ptr<InputFile> file = live_->open_unchanged(path, seen);
    if (seen.version != kAnyVersion) return file;
    const Location where{live_, path};
    return std::make_unique<AssumedFile>(
        std::move(file),
        [where, size = seen.size, require_unchanged = folder_at(where.parent().path).require_unchanged] {
          const FileRef now(where, where.stat(), size);
          // A removal takes a witness first, so they are looked at last.
          if (require_unchanged) require_unchanged();
          now.require(0, 0);
        });
  }

  std::shared_ptr<Store> live() override { return live_; }
  [[nodiscard]] std::string root() const override { return live_->root(); }
  std::string resolve(const std::string& path) override { return live_->resolve(path); }
  std::optional<std::int64_t> free_bytes(const std::string& folder) override {
    return live_->free_bytes(folder);
  }
  std::unique_ptr<OutputFile> create(const std::string& path, std::int64_t size) override {
    return live_->create(path, size);
  }
  std::unique_ptr<OutputFile> join(const std::string& path, std::int64_t size) override {
    return live_->join(path, size);
  }
  void remove(const std::string& path) override { live_->remove(path); }
  void sync(const std::string& folder) override { live_->sync(folder); }

 private:
  struct Folder {
    std::vector<Entry> entries;
    std::function<void()> require_unchanged;  // is set if the entries are assumed
  };

  [[nodiscard]] bool is_below_top(const std::string& path) const { return path.starts_with(top_ + "/"); }

  const Folder& folder_at(const std::string& path) {
    const std::scoped_lock lock(mutex_);
    if (!folders_.contains(path)) folders_.emplace(path, Folder{list_if_present({live_, path})});
    return folders_.at(path);
  }

  std::shared_ptr<Store> live_;
  std::string top_;
  std::mutex mutex_;
  std::map<std::string, Folder> folders_;  // an entry never changes
};

}  // namespace

Location lazy_snapshot(const Location& folder) {
  Location listed = folder.snapshot(false);
  // Only a bucket has pages, and a snapshot of one needs no other.
  const Store::Traits traits = folder.store->traits();
  if (listed.store != folder.store || !traits.is_remote || !traits.is_writable || folder.store->live())
    return listed;
  return {std::make_shared<LazySnapshot>(folder), folder.path};
}

void assume_files(const Location& folder, const std::map<std::string, std::int64_t>& sizes,
                  std::function<void()> require_unchanged) {
  auto* snapshot = dynamic_cast<LazySnapshot*>(folder.store.get());
  if (snapshot == nullptr) return;
  std::vector<Entry> files;
  files.reserve(sizes.size());
  for (const auto& [name, size] : sizes)
    files.push_back({.name = name, .size = size, .version = kAnyVersion});
  snapshot->assume(folder.path, std::move(files), std::move(require_unchanged));
}

}  // namespace tensorferry
