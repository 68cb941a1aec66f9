// An Extent is a byte range of a FileRef, which is a file that is opened only while it is read, since a
// checkpoint may have more files than a process may hold open.
#pragma once
#include <tuple>

#include "store/store.h"

namespace tensorferry {

class FileRef {
 public:
  // `seen` is the file as it was when the checkpoint was opened, or nullopt if it was absent. If its size is
  // not `written_size`, every range of it counts as damaged.
  FileRef(Location location, const std::optional<Entry>& seen, std::optional<std::int64_t> written_size = {});
  // Refers to the bytes `held`, which were extracted from the file at `origin`.
  FileRef(Location origin, std::shared_ptr<const InputFile> held);

  [[nodiscard]] const Location& location() const { return location_; }
  [[nodiscard]] bool is_remote() const { return !held_ && location_.store->traits().is_remote; }
  [[nodiscard]] bool has(std::int64_t offset, std::int64_t length) const {
    return size_ >= 0 && length <= size_ - offset && size_ == written_size_.value_or(size_);
  }
  // Throws Error unless the file has this range.
  void require(std::int64_t offset, std::int64_t length) const;
  // Throws Error if the file has changed since it was seen. Within a PrefetchScope, it is opened through
  // that.
  [[nodiscard]] std::shared_ptr<const InputFile> open() const;
  // Works like open(), but passes over any PrefetchScope.
  [[nodiscard]] std::shared_ptr<const InputFile> open_in_store() const;

  // Two references with the same identity give the same bytes.
  using Identity = std::tuple<const Store*, std::string_view, std::uint64_t>;
  [[nodiscard]] Identity identity() const { return {location_.store.get(), location_.path, version_}; }

 private:
  Location location_;
  std::shared_ptr<const InputFile> held_;
  std::int64_t size_ = -1;
  std::uint64_t version_ = 0;
  std::optional<std::int64_t> written_size_;
};

// While a PrefetchScope lives, it opens the FileRefs of the thread that made it. So a reader of a chunk finds
// the bytes that were downloaded for it, however many arrays and decoders lie in between.
class PrefetchScope {
 public:
  PrefetchScope();
  PrefetchScope(const PrefetchScope&) = delete;
  virtual ~PrefetchScope();

  // The result must not outlive this scope. Returns null if the scope holds nothing of `file`.
  [[nodiscard]] virtual std::shared_ptr<const InputFile> open(const FileRef& file) = 0;

 private:
  PrefetchScope* outer_;
};

struct Extent {
  std::shared_ptr<const FileRef> file;
  std::int64_t offset = 0;
  std::int64_t length = 0;

  void require() const { file->require(offset, length); }
  [[nodiscard]] std::string read(std::int64_t limit) const;
};

// Returns the extent of all of a file, or nullopt if there is no such file.
[[nodiscard]] std::optional<Extent> whole_file(const Location& location);

// Returns whether `file` is the pointer that Git LFS leaves in place of a file.
[[nodiscard]] bool holds_lfs_pointer(const Location& file);

}  // namespace tensorferry
