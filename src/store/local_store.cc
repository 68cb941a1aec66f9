#include "store/local_store.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <fstream>

#include "core/error.h"
#include "core/text.h"
#include "store/descriptor.h"
#include "store/local_files.h"

namespace tensorferry {
namespace {

namespace fs = std::filesystem;

constexpr int kRaceTries = 8;
constexpr int kMostLinks = 40;
// These are FUSE_SUPER_MAGIC and STATX_ATTR_MOUNT_ROOT, which the wheels' older kernel headers lack.
constexpr long kFuseType = 0x65735546;
constexpr std::uint64_t kMountRootAttribute = 0x2000;

void require(const std::error_code& code, std::string_view action, const std::string& path) {
  errno = code.value();
  if (code) throw system_error(action, path);
}

bool is_absent() { return errno == ENOENT || errno == ENOTDIR; }

void make_folders(const std::string& folder) {
  std::error_code code;
  // Another writer that ends may remove an empty folder on the way.
  for (int tries = 0; !folder.empty() && tries < kRaceTries; ++tries) {
    fs::create_directories(folder, code);
    if (code != std::errc::no_such_file_or_directory && code != std::errc::file_exists) break;
  }
  require(code, "make the folder", folder);
}

bool is_link(const std::string& path) {
  std::error_code absent;
  return fs::is_symlink(path, absent);
}

// Tells from errno why a rename did not happen. gcsfuse refuses a folder with EMFILE, and overlayfs with
// EXDEV.
Renamed outcome_of(int result, const std::string& from, const std::string& to) {
  if (result == 0) return Renamed::kDone;
  if (errno == ENOENT) return Renamed::kAbsent;
  if (errno == EEXIST || errno == ENOTEMPTY || errno == ENOTDIR || errno == EISDIR) return Renamed::kTaken;
  for (const int refusal : {EINVAL, ENOSYS, EOPNOTSUPP, EXDEV, EMFILE, EPERM, EBUSY}) {
    if (errno == refusal) return Renamed::kUnsupported;
  }
  throw system_error(fmt::format("move {} to", printable(from)), to);
}

// rename(2) would replace a file. NFS has no RENAME_NOREPLACE, but it has links, which never replace.
Renamed rename_file(const std::string& from, const std::string& to) {
  Renamed outcome =
      outcome_of(::renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), RENAME_NOREPLACE), from, to);
  if (outcome != Renamed::kUnsupported) return outcome;
  outcome = outcome_of(::link(from.c_str(), to.c_str()), from, to);
  if (outcome == Renamed::kDone && ::unlink(from.c_str()) != 0 && !is_absent())
    throw system_error("remove", from);
  if (outcome != Renamed::kUnsupported) return outcome;
  struct stat status {};
  return ::lstat(to.c_str(), &status) == 0 ? Renamed::kTaken
                                           : outcome_of(::rename(from.c_str(), to.c_str()), from, to);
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
      std::error_code vanished;
      const bool is_a_link = it->is_symlink(vanished);
      const bool is_loop = is_a_link && !fs::exists(it->path(), vanished) && vanished.value() == ELOOP;
      std::optional<Entry> entry = is_loop ? std::nullopt : stat(it->path());
      // A dangling link is still a name in the folder.
      if (!entry && !is_a_link) continue;
      entries.push_back(std::move(entry).value_or(Entry{it->path().filename()}));
      entries.back().is_link = is_a_link;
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

  // One pass stops following links at the first name that is absent, though a ".." may lead back out of it.
  std::string resolve(const std::string& path) override {
    std::error_code code;
    fs::path full = fs::absolute(path, code);
    for (int links = 0; links < kMostLinks; ++links) {
      fs::path next = fs::weakly_canonical(full, code);
      require(code, "resolve", path);
      if (!next.has_filename()) next = next.parent_path();
      if (is_link(next)) next = next.parent_path() / fs::read_symlink(next, code);
      if (next == full) return full;
      full = std::move(next);
    }
    errno = ELOOP;
    throw system_error("resolve", path);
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

  // The old file is removed and not emptied, since whoever made it may still be writing to it.
  std::unique_ptr<OutputFile> create_if(const std::string& path, std::int64_t size, bool joins,
                                        Approval approve) override {
    if (joins) return approve(std::nullopt), join(path, size);
    make_folders(fs::path(path).parent_path());
    for (;;) {
      if (std::unique_ptr<OutputFile> file = create_new_local_file(path, size)) return file;
      const std::optional<Entry> found = seen(path);
      approve(found);
      if (found) remove_files(fs::path(path).parent_path(), std::span(&*found, 1));
    }
  }

  bool compare_and_swap(const std::string& path, const std::optional<std::string>& expected,
                        const std::optional<std::string>& wanted) override {
    const std::string folder = fs::path(path).parent_path();
    std::vector<std::string> changed{folder};
    while (!expected && !stat(changed.back())) changed.push_back(fs::path(changed.back()).parent_path());
    if (!expected) make_folders(folder);
    if (!swap_content(path, expected, wanted)) return false;
    if (expected && wanted) return true;
    for (const std::string& each : changed) {
      // Once the file is gone, another process may remove its folder.
      const Descriptor opened(::open(each.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC), each);
      if (opened) opened.sync();
    }
    return true;
  }

  bool move_file(const std::string& from, const std::string& to, const Approval& approve) override {
    if (!seen(from)) return false;
    make_folders(fs::path(to).parent_path());
    Renamed outcome = rename_file(from, to);
    if (outcome == Renamed::kTaken) {
      approve(seen(to).value_or(Entry()));
      outcome = outcome_of(::rename(from.c_str(), to.c_str()), from, to);
    }
    if (outcome == Renamed::kDone || (outcome == Renamed::kAbsent && !seen(from)))
      return outcome == Renamed::kDone;
    throw io_error("cannot move {} to {}: {}", printable(from), printable(to),
                   outcome == Renamed::kUnsupported ? "this file system does not rename files"
                                                    : "a folder is in the way, or is gone");
  }

  void remove_files(const std::string& folder, std::span<const Entry> files) override {
    for (const Entry& file : files) {
      const std::string path = fs::path(folder) / file.name;
      const std::optional<Entry> now = seen(path);
      if (now && is_same_file(*now, file) && ::unlink(path.c_str()) != 0 && !is_absent())
        throw system_error("remove", path);
    }
  }

  void remove_empty(const std::string& folder) override {
    if (::rmdir(folder.c_str()) == 0 || errno != ENOTEMPTY) return;
    std::error_code code;
    for (fs::directory_iterator it(folder, code); !code && it != fs::directory_iterator(); it.increment(code))
      remove_empty(it->path());
    ::rmdir(folder.c_str());
  }

  void remove(const std::string& path) override {
    std::error_code code;
    // A writer that has lost the destination may still be adding files, or removing them too.
    for (int tries = 0; tries < kRaceTries; ++tries) {
      fs::remove_all(path, code);
      if (code != std::errc::directory_not_empty && code != std::errc::no_such_file_or_directory) break;
    }
    require(code, "remove", path);
  }

  std::shared_ptr<void> lock(const std::string& file) override { return lock_file(file); }

  bool is_mounted_bucket(const std::string& folder) override {
    struct statfs system {};
    struct stat status {};
    if (::statfs(folder.c_str(), &system) != 0 || system.f_type != kFuseType ||
        ::stat(folder.c_str(), &status) != 0) {
      return false;
    }
    const std::string device = fmt::format("{}:{}", major(status.st_dev), minor(status.st_dev));
    std::ifstream mounts("/proc/self/mountinfo");
    for (std::string line; std::getline(mounts, line);) {
      const std::vector<std::string> fields = split(line, ' ');
      if (fields.size() < 3 || fields[2] != device) continue;
      for (const char* type : {"fuse.gcsfuse", "fuse.s3fs", "fuse.goofys", "fuse.rclone"}) {
        if (std::ranges::count(fields, type) > 0) return true;
      }
    }
    return false;
  }

  bool replaceable(const std::string& folder) override {
    struct statx status {};
    const bool is_mount = ::statx(AT_FDCWD, folder.c_str(), 0, 0, &status) == 0 &&
                          (status.stx_attributes & kMountRootAttribute) != 0;
    std::error_code code;
    // A folder has to be read to be synced.
    return !is_mount && !fs::equivalent(folder, ".", code) &&
           ::access((folder + "/..").c_str(), R_OK | W_OK) == 0;
  }

  Renamed rename(const std::string& from, const std::string& to) override {
    const std::optional<Entry> entry = seen(from);
    if (!entry) return Renamed::kAbsent;
    if (!entry->is_folder || entry->is_link) return rename_file(from, to);
    return outcome_of(::rename(from.c_str(), to.c_str()), from, to);
  }

  void copy_permissions(const std::string& from, const std::string& to) override {
    struct stat status {};
    if (::stat(from.c_str(), &status) != 0) return;
    std::ignore = ::chown(to.c_str(), -1, status.st_gid);
    ::chmod(to.c_str(), (status.st_mode & ALLPERMS) | (S_ISDIR(status.st_mode) ? S_IRWXU : 0));
  }

  Renamed exchange(const std::string& a, const std::string& b) override {
    return outcome_of(::renameat2(AT_FDCWD, a.c_str(), AT_FDCWD, b.c_str(), RENAME_EXCHANGE), a, b);
  }

  void sync(const std::string& folder) override { Descriptor::open(folder, O_RDONLY | O_DIRECTORY).sync(); }

 private:
  // Returns what list() would show at `path`.
  std::optional<Entry> seen(const std::string& path) {
    if (!is_link(path)) return stat(path);
    return Entry{.name = fs::path(path).filename(), .is_link = true};
  }
};

}  // namespace

std::shared_ptr<Store> local_store() {
  static const auto store = std::make_shared<LocalStore>();
  return store;
}

}  // namespace tensorferry
