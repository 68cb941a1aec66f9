// The storage interface. Every file that the library reads or writes crosses it.
//
// A Store is a file system (local_store.h), a bucket or a Hub model (remote/), and its Traits say what it can
// do. A Location is a path in a Store, and locate() (any/locate.h) makes one from a path or a URL. A Store
// lists Entries, and opens InputFiles and OutputFiles. An Extent (extent.h) is a byte range that is opened
// only while it is read. Output goes through a Staging (staging.h), which commits it all at once.
#pragma once
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/source.h"
#include "tensorferry/error.h"

namespace tensorferry {

// Writes are fastest if their address in memory and their offset in the file are equal modulo this.
inline constexpr std::int64_t kPageBytes = 4096;

// Location::read() leaves this much capacity after the text, so that simdjson can parse it where it is.
inline constexpr std::int64_t kReadSlack = 64;

// In a store without rename, only this file shows that an Orbax step or item is finished.
inline constexpr const char* kCommitMarker = "commit_success.txt";

inline constexpr const char* kLostAndFound = "lost+found";

struct Entry {
  std::string name;
  bool is_folder = false;
  std::int64_t size = 0;
  std::uint64_t version = 0;  // changes when the file is replaced or written to
  bool is_link = false;       // a symbolic link, whose target the other fields describe; only list() sets it
  std::string tag;            // a bucket's own spelling of `version`, which a conditional request quotes
};

// Decides whether a write may replace the file `found`, which has its name, or drop somebody else's
// unfinished upload to that name, for which `found` is empty. It throws to refuse. The store replaces only
// what it saw before the call, and asks again if that has changed since.
using Approval = std::function<void(const std::optional<Entry>& found)>;

class InputFile {
 public:
  virtual ~InputFile() = default;
  [[nodiscard]] virtual const Entry& entry() const = 0;
  // Fills all of `out`, or throws.
  virtual void read(std::int64_t offset, MutableBytes out) const = 0;
  // Returns a view for one thread that is about to read this range from front to back, so that one request
  // can serve all those reads. The view must not outlive this file. Returns null where it would gain nothing.
  [[nodiscard]] virtual std::unique_ptr<InputFile> stream(std::int64_t /*offset*/,
                                                          std::int64_t /*length*/) const {
    return nullptr;
  }
};

// A file that is written in parts that do not overlap, in any order and from any thread. Writing a part again
// is harmless.
class OutputFile {
 public:
  virtual ~OutputFile() = default;
  virtual void write(std::int64_t offset, Bytes bytes) = 0;
  // When this returns, the content is durable. That includes the parts that other processes have flushed.
  virtual void finish() = 0;
  // Makes the parts whose write() has returned durable, and keeps them for Store::join() even if this object
  // is then dropped. Other threads may be writing.
  virtual void flush() = 0;
  // Ends this process's part in a file that another will finish. Call it after flush().
  virtual void close() {}
};

enum class Renamed : std::uint8_t {
  kDone,
  kAbsent,       // the source is gone, or the folder that was to take it
  kTaken,        // something else has the new name
  kUnsupported,  // the file system cannot do it for these paths
};

// Every method is safe to call from any thread, and throws Error with the path and the cause.
class Store {
 public:
  struct Traits {
    bool renames = true;              // folders can be renamed atomically
    std::int64_t min_part_bytes = 0;  // the minimum size of every part of a file but its last
    int concurrency = 4;              // writes worth having in flight
    bool is_writable = true;
    bool is_remote = false;  // each call waits for a network
    // Where parts have a minimum size, each file costs requests, so data is joined into files of this size or
    // more.
    std::int64_t large_file_bytes = 0;
    bool needs_equal_parts = false;  // all parts of a file but its last have one size
  };

  virtual ~Store() = default;
  [[nodiscard]] virtual Traits traits() const = 0;
  // Returns whether files in `folder` live in memory, so that writing them uses a processor and never waits.
  [[nodiscard]] virtual bool is_memory(const std::string& /*folder*/) { return false; }

  [[nodiscard]] virtual std::optional<Entry> stat(const std::string& path) = 0;
  // Returns the entries of `folder`, sorted by name.
  [[nodiscard]] virtual std::vector<Entry> list(const std::string& folder) = 0;
  // Returns the files below `folder` at any depth, sorted by their names, which are relative to it. A link to
  // a folder is one entry, and is not followed. An absent folder has none.
  [[nodiscard]] virtual std::vector<Entry> list_files(const std::string& folder);
  // Opens a file for reading. Returns null if there is no such file.
  [[nodiscard]] virtual std::unique_ptr<InputFile> open(const std::string& path) = 0;
  // Opens a file that was listed as `seen`. Opening it, or else reading it, throws Error if it has changed
  // since.
  [[nodiscard]] virtual std::unique_ptr<InputFile> open_unchanged(const std::string& path, const Entry& seen);
  // Returns a store for reading that lists what is below `folder` once, and then answers stat() and list()
  // from memory. Returns null where that would gain nothing, or would take more than one request and
  // `at_any_cost` is false.
  [[nodiscard]] virtual std::shared_ptr<Store> snapshot(const std::string& /*folder*/, bool /*at_any_cost*/) {
    return nullptr;
  }
  // Returns the store that a snapshot was taken of, and null for any other.
  [[nodiscard]] virtual std::shared_ptr<Store> live() { return nullptr; }
  // Returns the commit that a branch of the Hub is read at. Other stores have none.
  [[nodiscard]] virtual std::string commit_id() { return ""; }
  // Makes a store that has not been used yet read the commit_id() that another process has found.
  virtual void pin_to(const std::string& /*commit_id*/) {}
  // Forgets the content that it holds in memory, so that a read which failed its checksum can be repeated.
  virtual void drop_cache() {}
  // Returns the folder that has no other above it.
  [[nodiscard]] virtual std::string root() const { return "/"; }
  // Returns the canonical form of `path`: absolute, with links followed.
  [[nodiscard]] virtual std::string resolve(const std::string& path) = 0;
  // Returns the free space in `folder`, or nullopt if the store has no limit.
  [[nodiscard]] virtual std::optional<std::int64_t> free_bytes(const std::string& folder) = 0;

  // Creates a file and the folders above it. `size` is the file's final size, or 0 if that is not known.
  [[nodiscard]] virtual std::unique_ptr<OutputFile> create(const std::string& path, std::int64_t size) = 0;
  // Works like create(), but keeps the parts that earlier or concurrent processes have flushed. One of them
  // finishes the file. In a bucket, writing to a file that is finished already does nothing.
  [[nodiscard]] virtual std::unique_ptr<OutputFile> join(const std::string& path, std::int64_t size) = 0;
  // Works like create(), or like join() if `joins` is set, but replaces nothing that `approve` has not
  // allowed.
  [[nodiscard]] virtual std::unique_ptr<OutputFile> create_if(const std::string& path, std::int64_t size,
                                                              bool joins, Approval approve);
  // Atomically and durably gives a small file the content `wanted` if it has the content `expected`, and
  // returns whether it had. nullopt stands for an absent file.
  [[nodiscard]] virtual bool compare_and_swap(const std::string& path,
                                              const std::optional<std::string>& expected,
                                              const std::optional<std::string>& wanted);
  // Moves one file, making the folders above `to`, and replaces nothing that `approve` has not allowed. An
  // interruption may leave the file under both names. Returns false if there is no file at `from`.
  virtual bool move_file(const std::string& from, const std::string& to, const Approval& approve);
  // Removes those of `files` that are still as list_files(folder) or stat() showed them. Their names are
  // relative to `folder`.
  virtual void remove_files(const std::string& folder, std::span<const Entry> files);
  // Removes the folders at and below `folder` that hold no file.
  virtual void remove_empty(const std::string& /*folder*/) {}
  // Drops the parts of unfinished files at or below `path` that no listing shows.
  virtual void drop_uploads(const std::string& /*path*/) {}
  // Works like drop_uploads(), but only for the files below `folder` whose names `is_dropped` accepts.
  virtual void drop_uploads_if(const std::string& /*folder*/,
                               const std::function<bool(const std::string&)>& /*is_dropped*/) {}
  // Removes a file, or a folder with all that it holds. An absent one is not an error. Use it only for
  // folders that nobody else writes to.
  virtual void remove(const std::string& path) = 0;
  // Makes the names in `folder` durable.
  virtual void sync(const std::string& folder) = 0;

  // The methods below are used only if traits().renames is set.

  // Atomically moves a file, a link or a folder. It replaces nothing but an empty folder, and makes no
  // folders.
  [[nodiscard]] virtual Renamed rename(const std::string& from, const std::string& to);
  // Atomically swaps two folders.
  [[nodiscard]] virtual Renamed exchange(const std::string& a, const std::string& b);
  // Locks an existing file until the result is dropped, against other threads too, and not for a forked
  // child. Returns null if the file is absent or locked. On some file systems other hosts do not see the
  // lock.
  [[nodiscard]] virtual std::shared_ptr<void> lock(const std::string& file);
  // Returns whether `folder` is a bucket that is mounted as a file system. There a folder is renamed file by
  // file or not at all, and each sync of a file uploads all of it.
  [[nodiscard]] virtual bool is_mounted_bucket(const std::string& /*folder*/) { return false; }
  // Returns false if `folder` is a mount point or the working folder, or its parent cannot be both read and
  // written.
  [[nodiscard]] virtual bool replaceable(const std::string& /*folder*/) { return false; }
  // Gives `to` the mode and the group of `from`, as far as that exists and they can be given.
  virtual void copy_permissions(const std::string& /*from*/, const std::string& /*to*/) {}
};

// A path in a store.
struct Location {
  std::shared_ptr<Store> store;
  std::string path;

  // Returns the location of `name`, which may have several parts. Throws Error if it would lead outside this
  // folder.
  [[nodiscard]] Location operator/(std::string_view name) const;
  [[nodiscard]] Location parent() const;
  [[nodiscard]] std::string name() const;
  [[nodiscard]] std::string shown() const;  // the path, escaped for a message

  [[nodiscard]] std::optional<Entry> stat() const { return store->stat(path); }
  [[nodiscard]] Store::Traits traits() const;  // the traits for writing here
  [[nodiscard]] bool is_file() const;
  [[nodiscard]] bool is_folder() const;
  [[nodiscard]] std::vector<Entry> list() const { return store->list(path); }
  [[nodiscard]] std::vector<Entry> list_files() const { return store->list_files(path); }
  [[nodiscard]] Location resolved() const { return {store, store->resolve(path)}; }
  [[nodiscard]] Location snapshot(bool at_any_cost) const;  // see Store::snapshot()
  [[nodiscard]] Location nearest_existing() const;          // itself, or a folder above it

  // These throw Error if the file is absent; read() also if it is longer than `limit` bytes.
  [[nodiscard]] std::unique_ptr<InputFile> open() const;
  [[nodiscard]] std::string read(std::int64_t limit) const;
};

// Lists a folder that another process may remove at any moment. An absent one has no entries.
[[nodiscard]] std::vector<Entry> list_if_present(const Location& folder);

// Returns how many threads to use for many small requests about files at `where`.
[[nodiscard]] int requests_in_flight(const Location& where);

// These return errors of the kind kIo. A file that changes after its checkpoint was opened does not count as
// damaged.
[[nodiscard]] Error changed_while_read(const std::string& path);
[[nodiscard]] Error removed_while_read(const std::string& path);

// Returns whether two listings show the same file, not written to in between. A link stays the same if its
// target changes.
[[nodiscard]] bool is_same_file(const Entry& a, const Entry& b);

// Returns false for an absolute name, and one with an empty, "." or ".." part or a NUL.
[[nodiscard]] bool stays_inside(std::string_view name);

}  // namespace tensorferry
