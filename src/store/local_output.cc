#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <mutex>

#include "store/descriptor.h"
#include "store/local_files.h"

namespace tensorferry {
namespace {

constexpr std::int64_t kWorthDirect = 256 * kKiB;
// This much is mapped at a time, since mapped pages count as resident memory.
constexpr std::int64_t kMappedBytes = kMiB;
// MADV_POPULATE_WRITE, which older headers lack and kernels before 5.14 refuse.
constexpr int kPopulateForWriting = 23;

// Writes full pages with O_DIRECT, which saves a copy and leaves the final sync nothing to do.
class LocalOutput final : public OutputFile {
 public:
  LocalOutput(Descriptor file, std::int64_t size)
      : cached_(std::move(file)),
        direct_(open_direct(size), cached_.path()),
        mappable_(open_mappable(size), cached_.path()) {
    // Direct writes run in parallel only inside space that the file already has.
    if (direct_ && size > 0 && ::fallocate(direct_.fd(), 0, 0, size) != 0 &&
        (errno == ENOSPC || errno == EDQUOT)) {
      throw system_error("make room for", cached_.path());
    }
  }

  void write(std::int64_t offset, Bytes bytes) override {
    // A direct write must share no page of the cache with a cached one, and Arm's pages may have 64 KiB.
    const std::int64_t page = ::getpagesize();
    const std::int64_t head = round_up(offset, page) - offset;
    const std::int64_t middle = (std::ssize(bytes) - head) / page * page;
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
    mappable_.close();
    cached_.close();
  }
  void flush() override { cached_.sync(); }

 private:
  [[nodiscard]] int open_direct(std::int64_t size) const {
    if ((size > 0 && size < kWorthDirect) || is_tmpfs(cached_.path())) return -1;
    return ::open(cached_.path().c_str(), O_WRONLY | O_DIRECT | O_CLOEXEC);
  }

  // tmpfs takes the writes to one file in turn, but fills its mappings in parallel.
  [[nodiscard]] int open_mappable(std::int64_t size) const {
    if (size < kMappedBytes || !is_tmpfs(cached_.path()) || ::ftruncate(cached_.fd(), size) != 0) return -1;
    return ::open(cached_.path().c_str(), O_RDWR | O_CLOEXEC);
  }

  // Returns whether it wrote. The pages are allocated first, so that a lack of space is no signal.
  [[nodiscard]] bool write_mapped(std::int64_t offset, Bytes bytes) const {
    const std::int64_t lead = offset % ::getpagesize();
    const std::size_t length = lead + bytes.size();
    void* pages = ::mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_SHARED, mappable_.fd(), offset - lead);
    if (pages == MAP_FAILED) return false;
    const bool is_allocated = ::madvise(pages, length, kPopulateForWriting) == 0;
    if (is_allocated) std::memcpy(static_cast<std::byte*>(pages) + lead, bytes.data(), bytes.size());
    ::munmap(pages, length);
    return is_allocated;
  }

  void write_cached(std::int64_t offset, Bytes bytes) {
    // The kernel serializes these writes too, but makes the other threads spin on a core while they wait.
    std::unique_lock lock(cached_writes_, std::defer_lock);
    while (mappable_ && std::ssize(bytes) >= kWorthDirect && !lock.try_lock()) {
      const Bytes piece = bytes.first(std::min(std::ssize(bytes), kMappedBytes));
      if (!write_mapped(offset, piece)) break;
      offset += std::ssize(piece);
      bytes = bytes.subspan(piece.size());
    }
    if (bytes.empty()) return;
    if (!lock) lock.lock();
    cached_.write(offset, bytes);
  }

  Descriptor cached_;
  Descriptor direct_;
  Descriptor mappable_;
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
