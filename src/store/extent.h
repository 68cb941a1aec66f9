// A stretch of a file that is opened only while it is read, since a checkpoint may have more files than a
// process may hold open.
#pragma once
#include "store/store.h"

namespace tensorferry {

class FileRef {
 public:
  // `seen` is the file as it was when the checkpoint was opened, or nothing if it was absent. A file
  // that has another size than `written_size` is damaged in every stretch.
  FileRef(Location location, const std::optional<Entry>& seen, std::optional<std::int64_t> written_size = {});
  // Bytes that were taken out of the file at `origin`.
  FileRef(Location origin, std::shared_ptr<const InputFile> held);

  [[nodiscard]] const Location& location() const { return location_; }
  [[nodiscard]] bool is_remote() const { return !held_ && location_.store->traits().is_remote; }
  // Throws Error unless the file has this stretch.
  void require(std::int64_t offset, std::int64_t length) const;
  // Throws Error if the file has changed since it was seen.
  [[nodiscard]] std::shared_ptr<const InputFile> open() const;

 private:
  Location location_;
  std::shared_ptr<const InputFile> held_;
  std::int64_t size_ = -1;
  std::uint64_t version_ = 0;
  std::optional<std::int64_t> written_size_;
};

struct Extent {
  std::shared_ptr<const FileRef> file;
  std::int64_t offset = 0;
  std::int64_t length = 0;

  void require() const { file->require(offset, length); }
  [[nodiscard]] std::string read(std::int64_t limit) const;
};

// Nothing if there is no such file.
[[nodiscard]] std::optional<Extent> whole_file(const Location& location);

}  // namespace tensorferry
