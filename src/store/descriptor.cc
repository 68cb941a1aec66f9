#include "store/descriptor.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <boost/container_hash/hash.hpp>
#include <cerrno>
#include <system_error>

#include "core/error.h"
#include "core/text.h"

namespace tensorferry {

Error system_error(std::string_view action, const std::string& path) {
  const std::string reason = std::generic_category().message(errno);
  return io_error("cannot {} {}: {}", action, printable(path), reason);
}

Entry entry_of(std::string name, const struct stat& status) {
  const auto identity = std::tie(status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
  return {std::move(name), S_ISDIR(status.st_mode), status.st_size, boost::hash_value(identity)};
}

Descriptor::~Descriptor() {
  if (fd_ >= 0) ::close(fd_);
}

Descriptor Descriptor::open(const std::string& path, int flags) {
  const int fd = ::open(path.c_str(), flags | O_CLOEXEC, 0666);
  if (fd < 0) throw system_error("open", path);
  return {fd, path};
}

void Descriptor::read(std::int64_t offset, MutableBytes out) const {
  while (!out.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(::pread(fd_, out.data(), out.size(), offset));
    if (count < 0) throw system_error("read", path_);
    if (count == 0) throw damaged("{} ends before byte {}", printable(path_), offset + std::ssize(out));
    offset += count;
    out = out.subspan(count);
  }
}

void Descriptor::write(std::int64_t offset, Bytes bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(::pwrite(fd_, bytes.data(), bytes.size(), offset));
    if (count < 0) throw system_error("write", path_);
    offset += count;
    bytes = bytes.subspan(count);
  }
}

void Descriptor::sync() const {
  // EINVAL: this file system has nothing to sync for such a file, as some network ones say of folders.
  if (::fsync(fd_) != 0 && errno != EINVAL) throw system_error("sync", path_);
}

void Descriptor::close() {
  // Linux has closed the file even if the call was interrupted, but then the upload may not have ended.
  if (fd_ >= 0 && ::close(std::exchange(fd_, -1)) != 0) throw system_error("finish writing", path_);
}

}  // namespace tensorferry
