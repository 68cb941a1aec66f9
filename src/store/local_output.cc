#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>

#include "store/descriptor.h"
#include "store/local_files.h"

namespace tensorferry {
namespace {

constexpr std::int64_t kWorthDirect = 256 * kKiB;

// Writes full pages with O_DIRECT, which saves a copy and leaves the final sync nothing to do.
class LocalOutput final : public OutputFile {
 public:
  LocalOutput(Descriptor file, std::int64_t size)
      : cached_(std::move(file)), direct_(open_direct(size), cached_.path()) {
    // Direct writes run in parallel only inside space that the file already has.
    if (direct_ && size > 0 && ::fallocate(direct_.fd(), 0, 0, size) != 0 &&
        (errno == ENOSPC || errno == EDQUOT)) {
      throw system_error("make room for", cached_.path());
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

  void finish() override {
    flush();
    close();
  }
  void close() override {
    direct_.close();
    cached_.close();
  }
  void flush() override { cached_.sync(); }

 private:
  [[nodiscard]] int open_direct(std::int64_t size) const {
    if ((size > 0 && size < kWorthDirect) || is_tmpfs(cached_.path())) return -1;
    return ::open(cached_.path().c_str(), O_WRONLY | O_DIRECT | O_CLOEXEC);
  }

  void write_cached(std::int64_t offset, Bytes bytes) {
    if (bytes.empty()) return;
    // The kernel serializes these writes too, but makes the other threads spin on a core while they wait.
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
  return std::make_unique<LocalOutput>(Descriptor::open(path, O_WRONLY | O_CREAT | O_TRUNC), size);
}

std::unique_ptr<OutputFile> join_local_file(const std::string& path, std::int64_t size) {
  return std::make_unique<LocalOutput>(Descriptor::open(path, O_WRONLY | O_CREAT), size);
}

std::unique_ptr<OutputFile> create_new_local_file(const std::string& path, std::int64_t size) {
  Descriptor file(::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666), path);
  if (!file && errno != EEXIST) throw system_error("make", path);
  return file ? std::make_unique<LocalOutput>(std::move(file), size) : nullptr;
}

}  // namespace tensorferry
