// Output that appears whole or not at all, and survives a power cut once it has appeared.
#pragma once
#include "store/store.h"

namespace tensorferry {

// Orbax's mark of an unfinished checkpoint: it never lists such a folder, and may clean it up.
inline constexpr std::string_view kUnfinishedSuffix = ".orbax-checkpoint-tmp";

// Durable when this returns, but not its name.
void write_file(const Location& file, Bytes content);

// Whether `folder` holds nothing but what a fresh disk or an earlier attempt leaves.
[[nodiscard]] bool is_vacant(const Location& folder);

// Whether `folder`, in a store without rename, was begun by a Staging and never committed or wholly
// discarded.
[[nodiscard]] bool is_flagged(const Location& folder);

// Removes a folder from a store without rename. A cut leaves it flagged, with no commit marker.
void discard(const Location& folder);

// Files are written under a temporary name. A store without rename gets them in place: there a file named
// kUnfinishedSuffix flags the folder until the commit, and commit markers are held back until then.
class Staging {
 public:
  enum class Kind : std::uint8_t {
    kFolder,  // the names of the files are relative to the destination
    kFile,    // the first file is the destination itself, and the others go beside it
  };

  enum class Role : std::uint8_t {
    kFresh,    // clears what an earlier attempt has left
    kResumed,  // goes on from it
    kGuest,    // adds files to what another process is staging; commit() only makes them durable
  };

  // A folder for the caller's own records of an attempt. Whatever clears the attempt removes it first, and
  // the commit removes it too.
  [[nodiscard]] static Location journal_folder(const Location& destination, Kind kind);

  // What is at `destination` is replaced: the caller has decided that it may be. That happens in commit(), or
  // at once for a folder in a store without rename. Another attempt that is still running is an Error, here
  // or in commit().
  Staging(const Location& destination, Kind kind, Role role = Role::kFresh);
  Staging(const Staging&) = delete;
  // Removes what was not committed, unless keep() was called.
  ~Staging();

  [[nodiscard]] const Location& root() const;
  // Leaves the files for a later attempt if this one fails.
  void keep();

  // These are safe to call from any thread. Finish each file before the commit.
  [[nodiscard]] std::unique_ptr<OutputFile> create(const std::string& name, std::int64_t size);
  [[nodiscard]] std::unique_ptr<OutputFile> join(const std::string& name, std::int64_t size);
  // Counts a file that an earlier attempt or another process has written as part of the output.
  void adopt(const std::string& name);
  void put(const std::string& name, Bytes content);
  void put(const std::string& name, std::string_view content) {
    put(name, std::as_bytes(std::span(content)));
  }

  // Makes the names of the files that were made so far durable.
  void sync();

  void commit();

  class Method;

 private:
  std::unique_ptr<Method> method_;
};

}  // namespace tensorferry
