// Output that appears whole or not at all, and survives a power cut once it has appeared.
#pragma once
#include <mutex>
#include <set>

#include "store/store.h"

namespace tensorferry {

// Orbax's mark of an unfinished checkpoint: it never lists such a folder, and may clean it up.
inline constexpr std::string_view kUnfinishedSuffix = ".orbax-checkpoint-tmp";

// Whether `folder` holds nothing but what a fresh disk or an earlier attempt leaves.
[[nodiscard]] bool is_vacant(const Location& folder);

// Files are written under a temporary name. A store without rename gets them in place, so there the caller
// must write last the file that makes the output look finished.
class Staging {
 public:
  enum class Kind : std::uint8_t {
    kFolder,  // the names of the files are relative to the destination
    kFile,    // the first file is the destination itself, and the others go beside it
    kGuest,   // adds files to the folder that another process is staging; commit() only makes them durable
  };

  // What is at `destination` is replaced by commit(): the caller has decided that it may be. Leftovers of an
  // earlier attempt are cleared, and an attempt that is still running is an Error.
  Staging(const Location& destination, Kind kind);
  Staging(const Staging&) = delete;
  // Removes what was not committed.
  ~Staging();

  // These are safe to call from any thread. Finish each file before the commit.
  [[nodiscard]] std::unique_ptr<OutputFile> create(const std::string& name, std::int64_t size);
  void put(const std::string& name, Bytes content);
  void put(const std::string& name, std::string_view content) {
    put(name, std::as_bytes(std::span(content)));
  }

  void commit();

 private:
  void move_entries();

  Location destination_;
  Kind kind_;
  Location root_;
  bool inside_ = false;  // the root is in the destination, which cannot itself be replaced
  bool committed_ = false;
  std::shared_ptr<void> claim_;
  std::mutex mutex_;
  std::set<std::string> folders_;
  std::vector<std::string> entries_;  // of the root, in the order in which they were made
};

}  // namespace tensorferry
