#include "store/scratch.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "core/error.h"

namespace tensorferry {
namespace {

Descriptor open_unnamed(const std::string& folder) {
  std::string path = scratch_folder(folder) + "/tensorferry-scratch-XXXXXX";
  const int fd = ::mkostemp(path.data(), O_CLOEXEC);
  if (fd < 0)
    throw advise(system_error("make the scratch file", path), {}, "name a folder for it with --scratch");
  ::unlink(path.c_str());
  return {fd, path};
}

}  // namespace

std::string scratch_folder(const std::string& folder) {
  if (!folder.empty()) return folder;
  const char* temporary = std::getenv("TMPDIR");
  return temporary != nullptr && *temporary != '\0' ? temporary : "/tmp";
}

UnnamedFile::UnnamedFile(const std::string& folder) : file_(open_unnamed(folder)) {}

void Scratch::append(Bytes bytes) {
  entry_.size += std::ssize(bytes);
  if (entry_.size - flushed_ <= in_memory_) {
    tail_.insert(tail_.end(), bytes.begin(), bytes.end());
    return;
  }
  if (!file_) file_.emplace("");
  file_->write(flushed_, tail_);
  file_->write(flushed_ + std::ssize(tail_), bytes);
  flushed_ = entry_.size;
  tail_.clear();
}

void Scratch::read(std::int64_t offset, MutableBytes out) const {
  const std::int64_t on_disk = std::clamp<std::int64_t>(flushed_ - offset, 0, std::ssize(out));
  if (file_) file_->read(offset, out.first(on_disk));
  if (on_disk == std::ssize(out)) return;
  std::copy_n(&tail_[offset + on_disk - flushed_], out.size() - on_disk, &out[on_disk]);
}

}  // namespace tensorferry
