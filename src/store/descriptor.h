// An open file of this machine. Every failure is an Error that names the path.
#pragma once
#include <string>
#include <utility>

#include "store/store.h"
#include "tensorferry/error.h"

struct stat;

namespace tensorferry {

// Returns an Error that says "cannot `action` `path`: " and the text of errno.
[[nodiscard]] Error system_error(std::string_view action, const std::string& path);

[[nodiscard]] Entry entry_of(std::string name, const struct stat& status);

class Descriptor {
 public:
  // Takes over `fd`, which may be the -1 of a failed call.
  Descriptor(int fd, std::string path) : fd_(fd), path_(std::move(path)) {}
  Descriptor(Descriptor&& other) noexcept
      : fd_(std::exchange(other.fd_, -1)), path_(std::move(other.path_)) {}
  ~Descriptor();

  [[nodiscard]] static Descriptor open(const std::string& path, int flags);

  explicit operator bool() const { return fd_ >= 0; }
  [[nodiscard]] int fd() const { return fd_; }
  [[nodiscard]] const std::string& path() const { return path_; }

  void read(std::int64_t offset, MutableBytes out) const;
  void write(std::int64_t offset, Bytes bytes) const;
  void sync() const;
  // Throws Error if closing fails: NFS and gcsfuse report a failed write as late as this. The destructor
  // reports nothing.
  void close();

 private:
  int fd_;
  std::string path_;
};

}  // namespace tensorferry
