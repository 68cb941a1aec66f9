// Bytes at a URL. Every file that the library reads or writes crosses this interface.
#pragma once
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/source.h"

namespace tensorferry {

// Writes are fastest from memory whose address has the same remainder by this as their offset in the file.
inline constexpr std::int64_t kPageBytes = 4096;

// Location::read() leaves this much capacity after the text, so that simdjson can parse it where it is.
inline constexpr std::int64_t kReadSlack = 64;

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
};

// Written in parts that do not overlap, in any order and from any thread. Writing a part again is harmless.
class OutputFile {
 public:
  virtual ~OutputFile() = default;
  virtual void write(std::int64_t offset, Bytes bytes) = 0;
  // When this returns, the content is durable.
  virtual void finish() = 0;
};

// Every method is safe to call from any thread, and throws Error with the path and the cause.
class Store {
 public:
  struct Traits {
    bool renames = true;              // folders can be renamed atomically
    std::int64_t min_part_bytes = 0;  // for every part of a file but its last
    int concurrency = 4;              // writes worth having in flight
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
  // The one spelling of `path`: absolute, with links followed.
  [[nodiscard]] virtual std::string resolve(const std::string& path) = 0;
  // Nothing where the store has no limit.
  [[nodiscard]] virtual std::optional<std::int64_t> free_bytes(const std::string& folder) = 0;

  // Makes the folders above it too. `size` is the file's final size, or 0 if that is not known.
  [[nodiscard]] virtual std::unique_ptr<OutputFile> create(const std::string& path, std::int64_t size) = 0;
  // Removes a file, or a folder with all that it holds. Absent is fine.
  virtual void remove(const std::string& path) = 0;

  // The rest is used only where traits().renames.

  // Makes `folder` and holds it until the result is dropped. Null if another process holds it.
  [[nodiscard]] virtual std::shared_ptr<void> claim(const std::string& folder) = 0;
  // False if `folder` is a mount point or the working folder, or its parent cannot be both read and written.
  [[nodiscard]] virtual bool replaceable(const std::string& folder) = 0;
  // `to` is absent, a file or an empty folder.
  virtual void rename(const std::string& from, const std::string& to) = 0;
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
  [[nodiscard]] Location nearest_existing() const;  // itself, or a folder above it

  // These throw Error if the file is absent; read() also if it is longer than `limit` bytes.
  [[nodiscard]] std::unique_ptr<InputFile> open() const;
  [[nodiscard]] std::string read(std::int64_t limit) const;
};

[[nodiscard]] Location locate(const std::string& url);

// False for an absolute name, and one with an empty, "." or ".." part or a NUL.
[[nodiscard]] bool stays_inside(std::string_view name);

}  // namespace tensorferry
