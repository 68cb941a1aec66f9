#include "store/local_store.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>

#include "core/error.h"
#include "core/text.h"
#include "store/descriptor.h"
#include "store/local_output.h"

namespace tensorferry {
namespace {

namespace fs = std::filesystem;

void require(const std::error_code& code, std::string_view action, const std::string& path) {
  errno = code.value();
  if (code) throw system_error(action, path);
}

bool is_absent() { return errno == ENOENT || errno == ENOTDIR; }

void make_folders(const std::string& folder) {
  std::error_code code;
  if (!folder.empty()) fs::create_directories(folder, code);
  require(code, "make the folder", folder);
}

class LocalInput final : public InputFile {
 public:
  explicit LocalInput(Descriptor file) : file_(std::move(file)) {
    struct stat status {};
    if (::fstat(file_.fd(), &status) != 0) throw system_error("open", file_.path());
    if (!S_ISREG(status.st_mode)) throw invalid("{} is not a regular file", printable(file_.path()));
    entry_ = entry_of({}, status);
  }

  [[nodiscard]] const Entry& entry() const override { return entry_; }
  void read(std::int64_t offset, MutableBytes out) const override { file_.read(offset, out); }

 private:
  Descriptor file_;
  Entry entry_;
};

class LocalStore final : public Store {
 public:
  [[nodiscard]] Traits traits() const override { return {}; }

  bool is_memory(const std::string& folder) override { return is_tmpfs(folder); }

  std::optional<Entry> stat(const std::string& path) override {
    struct stat status {};
    if (::stat(path.c_str(), &status) == 0) return entry_of(path.substr(path.rfind('/') + 1), status);
    if (is_absent()) return std::nullopt;
    throw system_error("look at", path);
  }

  std::vector<Entry> list(const std::string& folder) override {
    std::vector<Entry> entries;
    std::error_code code;
    for (fs::directory_iterator it(folder, code); !code && it != fs::directory_iterator();
         it.increment(code)) {
      // A dangling link is still a name in the folder.
      entries.push_back(stat(it->path()).value_or(Entry{it->path().filename()}));
    }
    require(code, "list", folder);
    std::ranges::sort(entries, {}, &Entry::name);
    return entries;
  }

  std::unique_ptr<InputFile> open(const std::string& path) override {
    // Without O_NONBLOCK, opening a named pipe would wait for ever.
    const int fd = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd >= 0) return std::make_unique<LocalInput>(Descriptor(fd, path));
    if (is_absent()) return nullptr;
    throw system_error("open", path);
  }

  std::string resolve(const std::string& path) override {
    std::error_code code;
    const fs::path full = fs::weakly_canonical(fs::absolute(path, code), code);
    require(code, "resolve", path);
    return full.has_filename() ? full : full.parent_path();
  }

  std::optional<std::int64_t> free_bytes(const std::string& folder) override {
    struct statvfs system {};
    if (::statvfs(folder.c_str(), &system) != 0 || system.f_blocks == 0) return std::nullopt;
    return system.f_bavail * system.f_frsize;
  }

  std::unique_ptr<OutputFile> create(const std::string& path, std::int64_t size) override {
    make_folders(fs::path(path).parent_path());
    return create_local_file(path, size);
  }

  std::unique_ptr<OutputFile> join(const std::string& path, std::int64_t size) override {
    make_folders(fs::path(path).parent_path());
    return join_local_file(path, size);
  }

  void remove(const std::string& path) override {
    std::error_code code;
    fs::remove_all(path, code);
    require(code, "remove", path);
  }

  std::shared_ptr<void> claim(const std::string& folder) override {
    make_folders(folder);
    auto held = std::make_shared<Descriptor>(Descriptor::open(folder, O_RDONLY | O_DIRECTORY | O_NOFOLLOW));
    // Any other failure is a file system without locks.
    return ::flock(held->fd(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK ? nullptr : held;
  }

  bool replaceable(const std::string& folder) override {
    struct statx status {};
    const bool is_mount = ::statx(AT_FDCWD, folder.c_str(), 0, 0, &status) == 0 &&
                          (status.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0;
    std::error_code code;
    // A folder has to be read to be synced.
    return !is_mount && !fs::equivalent(folder, ".", code) &&
           ::access((folder + "/..").c_str(), R_OK | W_OK) == 0;
  }

  void rename(const std::string& from, const std::string& to) override {
    if (::rename(from.c_str(), to.c_str()) != 0) throw system_error("move the output to", to);
  }

  void copy_permissions(const std::string& from, const std::string& to) override {
    struct stat status {};
    if (::stat(from.c_str(), &status) != 0) return;
    std::ignore = ::chown(to.c_str(), -1, status.st_gid);
    ::chmod(to.c_str(), (status.st_mode & ALLPERMS) | (S_ISDIR(status.st_mode) ? S_IRWXU : 0));
  }

  void exchange(const std::string& a, const std::string& b) override {
    if (::renameat2(AT_FDCWD, a.c_str(), AT_FDCWD, b.c_str(), RENAME_EXCHANGE) == 0) return;
    if (errno != EINVAL && errno != ENOSYS) throw system_error("replace", b);
    // NFS cannot swap. A kill between these leaves both whole, and one under a name that nothing cleans up.
    const std::string aside = b + ".replaced";
    rename(b, aside);
    rename(a, b);
    rename(aside, a);
  }

  void sync(const std::string& folder) override { Descriptor::open(folder, O_RDONLY | O_DIRECTORY).sync(); }
};

}  // namespace

std::shared_ptr<Store> local_store() {
  static const auto store = std::make_shared<LocalStore>();
  return store;
}

}  // namespace tensorferry
