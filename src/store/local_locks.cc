#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <set>
#include <thread>

#include "core/stop.h"
#include "kernel/checksum.h"
#include "store/descriptor.h"
#include "store/local_files.h"

namespace tensorferry {
namespace {

using Inode = std::pair<dev_t, ino_t>;

// The files that this process has locked. Closing any descriptor of such a file would drop its lock, so a
// second thread must not even open it.
struct LockedFiles {
  // It is never destroyed, since a save may still be running while the process exits.
  static LockedFiles& instance() {
    static LockedFiles& files = *new LockedFiles();
    return files;
  }

  LockedFiles() {
    ::pthread_atfork([] { instance().mutex.lock(); }, [] { instance().mutex.unlock(); },
                     [] {
                       instance().inodes.clear();
                       instance().mutex.unlock();
                     });
  }

  std::mutex mutex;
  std::set<Inode> inodes;
};

class FileLock {
 public:
  FileLock(Inode inode, const std::string& path) : inode_(std::move(inode)) {
    const std::scoped_lock guard(LockedFiles::instance().mutex);
    if (!LockedFiles::instance().inodes.insert(inode_).second) return;
    file_.emplace(-1, path);
  }
  FileLock(const FileLock&) = delete;

  ~FileLock() {
    if (!file_) return;
    file_.reset();
    const std::scoped_lock guard(LockedFiles::instance().mutex);
    LockedFiles::instance().inodes.erase(inode_);
  }

  // Returns the open file, or null if another holds the lock or the path no longer leads to the inode.
  Descriptor* acquire() {
    if (!file_) return nullptr;
    const std::string path = file_->path();
    Descriptor& file = file_.emplace(::open(path.c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW), path);
    if (!file && errno == ENOENT) return nullptr;
    if (!file) throw system_error("lock", path);
    flock whole{.l_type = F_WRLCK, .l_whence = SEEK_SET};
    // Any other failure is a file system without locks.
    if (::fcntl(file.fd(), F_SETLK, &whole) != 0 && (errno == EAGAIN || errno == EACCES)) return nullptr;
    return inode_at(path) == inode_ ? &file : nullptr;
  }

  static std::optional<Inode> inode_at(const std::string& path) {
    struct stat status {};
    if (::stat(path.c_str(), &status) == 0) return Inode(status.st_dev, status.st_ino);
    if (errno == ENOENT || errno == ENOTDIR) return std::nullopt;
    throw system_error("look at", path);
  }

 private:
  Inode inode_;
  std::optional<Descriptor> file_;
};

void replace_content(Descriptor& file, const std::string& content) {
  file.write(0, bytes_of(content));
  if (::ftruncate(file.fd(), std::ssize(content)) != 0) throw system_error("write", file.path());
  file.sync();
  file.close();
}

bool has_content(const Descriptor& file, const std::string& content) {
  struct stat status {};
  if (::fstat(file.fd(), &status) != 0) throw system_error("look at", file.path());
  if (status.st_size != std::ssize(content)) return false;
  std::string found(content.size(), '\0');
  file.read(0, std::as_writable_bytes(std::span(found)));
  return found == content;
}

}  // namespace

std::shared_ptr<void> lock_file(const std::string& path) {
  const std::optional<Inode> inode = FileLock::inode_at(path);
  if (!inode) return nullptr;
  auto lock = std::make_shared<FileLock>(*inode, path);
  return lock->acquire() != nullptr ? lock : nullptr;
}

bool swap_content(const std::string& path, const std::optional<std::string>& expected,
                  const std::optional<std::string>& wanted) {
  if (!expected && !wanted) return !FileLock::inode_at(path);
  // A new file is empty until it is filled under the lock, and an empty one counts as absent.
  if (!expected && !Descriptor(::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666), path) &&
      errno != EEXIST) {
    throw system_error("make", path);
  }
  while (const std::optional<Inode> inode = FileLock::inode_at(path)) {
    FileLock lock(*inode, path);
    if (Descriptor* file = lock.acquire()) {
      if (!has_content(*file, expected.value_or(""))) return false;
      if (wanted) replace_content(*file, *wanted);
      if (!wanted && ::unlink(path.c_str()) != 0) throw system_error("remove", path);
      return true;
    }
    StopScope::throw_if_stopped();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return false;
}

}  // namespace tensorferry
