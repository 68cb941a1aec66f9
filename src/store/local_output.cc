#include "store/local_output.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>

#include "store/descriptor.h"

namespace tensorferry {
namespace {

constexpr std::int64_t kWorthDirect = 256 * kKiB;

// Whole pages go around the page cache, which saves a copy and leaves the final sync nothing to do.
class LocalOutput final : public OutputFile {
 public:
  LocalOutput(const std::string& path, std::int64_t size, int flags)
      : cached_(Descriptor::open(path, O_WRONLY | flags)), direct_(open_direct(size), path) {
    // Direct writes run side by side only inside space that the file already has.
    if (direct_ && size > 0 && ::fallocate(direct_.fd(), 0, 0, size) != 0 &&
        (errno == ENOSPC || errno == EDQUOT)) {
      throw system_error("make room for", path);
    }
  }

  void write(std::int64_t offset, Bytes bytes) override {
    const std::int64_t head = round_up(offset, kPageBytes) - offset;
    const std::int64_t middle = (std::ssize(bytes) - head) / kPageBytes * kPageBytes;
    const bool aligned = (reinterpret_cast<std::uintptr_t>(bytes.data()) + head) % kPageBytes == 0;
    if (!direct_ || !aligned || middle < kWorthDirect) return write_cached(offset, bytes);
    // A file system may refuse the alignment, or take a part. The cached path then goes on, or says what is
    // wrong.
    const ssize_t taken = ::pwrite(direct_.fd(), &bytes[head], middle, offset + head);
    if (taken < 0 && errno != EINVAL && errno != EINTR) throw system_error("write", direct_.path());
    const std::int64_t done = head + std::max<std::int64_t>(taken, 0);
    write_cached(offset, bytes.first(head));
    write_cached(offset + done, bytes.subspan(done));
  }

  void finish() override { flush(); }
  void flush() override { cached_.sync(); }

 private:
  [[nodiscard]] int open_direct(std::int64_t size) const {
    if ((size > 0 && size < kWorthDirect) || is_tmpfs(cached_.path())) return -1;
    return ::open(cached_.path().c_str(), O_WRONLY | O_DIRECT | O_CLOEXEC);
  }

  void write_cached(std::int64_t offset, Bytes bytes) {
    if (bytes.empty()) return;
    // The kernel takes these one at a time too, but makes the others spin on a core while they wait.
    const std::scoped_lock lock(cached_writes_);
    cached_.write(offset, bytes);
  }

  Descriptor cached_;
  Descriptor direct_;
  std::mutex cached_writes_;
};

}  // namespace

bool is_tmpfs(const std::string& path) {
  struct statfs system {};
  return ::statfs(path.c_str(), &system) == 0 && system.f_type == TMPFS_MAGIC;
}

std::unique_ptr<OutputFile> create_local_file(const std::string& path, std::int64_t size) {
  return std::make_unique<LocalOutput>(path, size, O_CREAT | O_TRUNC);
}

std::unique_ptr<OutputFile> join_local_file(const std::string& path, std::int64_t size) {
  return std::make_unique<LocalOutput>(path, size, O_CREAT);
}

}  // namespace tensorferry
