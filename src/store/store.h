// Bytes at a URL. Every file that the library reads or writes crosses this interface.
#pragma once
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/source.h"
#include "tensorferry/error.h"

namespace tensorferry {

// Writes are fastest from memory whose address has the same remainder by this as their offset in the file.
inline constexpr std::int64_t kPageBytes = 4096;

// Location::read() leaves this much capacity after the text, so that simdjson can parse it where it is.
inline constexpr std::int64_t kReadSlack = 64;

// In a store without rename, only this file shows that an Orbax step or item is finished.
inline constexpr const char* kCommitMarker = "commit_success.txt";

struct Entry {
  std::string name;
  bool is_folder = false;
  std::int64_t size = 0;
  std::uint64_t version = 0;  // changes when the file is replaced or written to
};

class InputFile {
 public:
  virtual ~InputFile() = default;
  [[nodiscard]] virtual const Entry& entry() const = 0;
  // Fills all of `out`, or throws.
  virtual void read(std::int64_t offset, MutableBytes out) const = 0;
  // A view for one thread that is about to go through this stretch from its front to its back, so that one
  // request can serve all those reads. It must not outlive this file. Null where that would gain nothing.
  [[nodiscard]] virtual std::unique_ptr<InputFile> stream(std::int64_t /*offset*/,
                                                          std::int64_t /*length*/) const {
    return nullptr;
  }
};

// Written in parts that do not overlap, in any order and from any thread. Writing a part again is harmless.
class OutputFile {
 public:
  virtual ~OutputFile() = default;
  virtual void write(std::int64_t offset, Bytes bytes) = 0;
  // When this returns, the content is durable. That includes the parts that other processes have flushed.
  virtual void finish() = 0;
  // Makes the parts whose write() has returned durable, and keeps them for Store::join() even if this object
  // is then dropped. Other threads may be writing.
  virtual void flush() = 0;
};

// Every method is safe to call from any thread, and throws Error with the path and the cause.
class Store {
 public:
  struct Traits {
    bool renames = true;              // folders can be renamed atomically
    std::int64_t min_part_bytes = 0;  // for every part of a file but its last
    int concurrency = 4;              // writes worth having in flight
    bool is_writable = true;
    bool is_remote = false;  // each call waits for a network
  };

  virtual ~Store() = default;
  [[nodiscard]] virtual Traits traits() const = 0;
  // Whether files in `folder` live in memory, so that writing them is work for a processor and no wait.
  [[nodiscard]] virtual bool is_memory(const std::string& /*folder*/) { return false; }

  [[nodiscard]] virtual std::optional<Entry> stat(const std::string& path) = 0;
  // Sorted by name.
  [[nodiscard]] virtual std::vector<Entry> list(const std::string& folder) = 0;
  // Null if there is no such file.
  [[nodiscard]] virtual std::unique_ptr<InputFile> open(const std::string& path) = 0;
  // For a file that was seen as `seen`. Opening it, or else reading it, throws Error if it has changed since.
  [[nodiscard]] virtual std::unique_ptr<InputFile> open_unchanged(const std::string& path, const Entry& seen);
  // A store for reading that lists what is below `folder` once, and then answers stat() and list() from
  // memory. Null where that would gain nothing, or would take more than one request and `at_any_cost` is
  // false.
  [[nodiscard]] virtual std::shared_ptr<Store> snapshot(const std::string& /*folder*/, bool /*at_any_cost*/) {
    return nullptr;
  }
  // The folder that has no other above it.
  [[nodiscard]] virtual std::string root() const { return "/"; }
  // The one spelling of `path`: absolute, with links followed.
  [[nodiscard]] virtual std::string resolve(const std::string& path) = 0;
  // Nothing where the store has no limit.
  [[nodiscard]] virtual std::optional<std::int64_t> free_bytes(const std::string& folder) = 0;

  // Makes the folders above it too. `size` is the file's final size, or 0 if that is not known.
  [[nodiscard]] virtual std::unique_ptr<OutputFile> create(const std::string& path, std::int64_t size) = 0;
  // Like create(), but keeps the parts that earlier or concurrent processes have flushed. One of them
  // finishes the file. In a bucket, writing to a file that is finished already does nothing.
  [[nodiscard]] virtual std::unique_ptr<OutputFile> join(const std::string& path, std::int64_t size) = 0;
  // Drops the parts of unfinished files at or below `path` that no listing shows.
  virtual void drop_uploads(const std::string& /*path*/) {}
  // Removes a file, or a folder with all that it holds. Absent is fine. Without traits().renames, the files
  // named kCommitMarker go first.
  virtual void remove(const std::string& path) = 0;
  // `to` is absent, a file or an empty folder. Without traits().renames, it copies and then removes.
  virtual void rename(const std::string& from, const std::string& to) = 0;

  // The rest is used only where traits().renames.

  // Makes `folder` and holds it until the result is dropped. Null if another process holds it.
  [[nodiscard]] virtual std::shared_ptr<void> claim(const std::string& folder) = 0;
  // False if `folder` is a mount point or the working folder, or its parent cannot be both read and written.
  [[nodiscard]] virtual bool replaceable(const std::string& folder) = 0;
  // Gives `to` the mode and the group of `from`, as far as that exists and they can be given.
  virtual void copy_permissions(const std::string& /*from*/, const std::string& /*to*/) {}
  // Swaps two folders.
  virtual void exchange(const std::string& a, const std::string& b) = 0;
  // Makes the names in `folder` durable.
  virtual void sync(const std::string& folder) = 0;
};

// A path in a store.
struct Location {
  std::shared_ptr<Store> store;
  std::string path;

  // `name` may have several parts. Throws Error if it would lead outside this folder.
  [[nodiscard]] Location operator/(std::string_view name) const;
  [[nodiscard]] Location parent() const;
  [[nodiscard]] std::string name() const;
  [[nodiscard]] std::string shown() const;  // escaped for a message

  [[nodiscard]] std::optional<Entry> stat() const { return store->stat(path); }
  [[nodiscard]] Store::Traits traits() const;  // for writing here
  [[nodiscard]] bool is_file() const;
  [[nodiscard]] bool is_folder() const;
  [[nodiscard]] std::vector<Entry> list() const { return store->list(path); }
  [[nodiscard]] Location resolved() const { return {store, store->resolve(path)}; }
  [[nodiscard]] Location snapshot(bool at_any_cost) const;  // see Store::snapshot()
  [[nodiscard]] Location nearest_existing() const;          // itself, or a folder above it

  // These throw Error if the file is absent; read() also if it is longer than `limit` bytes.
  [[nodiscard]] std::unique_ptr<InputFile> open() const;
  [[nodiscard]] std::string read(std::int64_t limit) const;
};

// `url` is a path of this machine, or begins with gs://, s3:// or hf://. The path of the result is such a URL
// too.
[[nodiscard]] Location locate(const std::string& url);

// How many threads to ask with, where there are many small questions about files at `where`.
[[nodiscard]] int requests_in_flight(const Location& where);

[[nodiscard]] Error changed_while_read(const std::string& path);

// False for an absolute name, and one with an empty, "." or ".." part or a NUL.
[[nodiscard]] bool stays_inside(std::string_view name);

}  // namespace tensorferry
