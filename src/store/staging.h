// Writes output that appears complete or not at all, and removes output that has appeared.
//
// A Destination is a place, with the files there that the caller has decided to give up. A Staging is one
// attempt to write that place. It removes only those files and what attempts at the place have written. A new
// attempt takes the place over from an earlier one, which may be dead or only slow: that one can then no
// longer commit, or touch a file of the new one.
#pragma once

#include <set>

#include "store/store.h"

namespace tensorferry {

// Orbax's suffix for an unfinished checkpoint: it never lists such a folder, and may clean it up.
inline constexpr std::string_view kUnfinishedSuffix = ".orbax-checkpoint-tmp";

// The file is durable when this returns, but its name is not.
void write_file(const Location& file, Bytes content);

struct Destination {
  enum class Kind : std::uint8_t {
    kFolder,  // the names of the files are relative to `place`
    kFile,    // `place` is the first file, and its sidecar goes beside it
  };

  Location place;  // resolved already
  Kind kind = Kind::kFolder;
  std::vector<Entry> replaced;  // as occupants() showed them

  // Returns the names that the checkpoint now at `place` needs. An attempt that has lost the place keeps
  // those of its files, because the winner may have resumed it. Without this function it keeps them all.
  std::function<std::set<std::string>()> files_in_use;

  // Another program has made the folder for this output alone, and commits or removes it. The files go
  // straight there, and a commit only makes them durable.
  bool is_lent = false;

  // Returns the folder that the names of the files are relative to.
  [[nodiscard]] Location base() const { return kind == Kind::kFolder ? place : place.parent(); }
};

// Completes or undoes a replacement or a removal that was interrupted. Call it before checking what is at a
// destination.
void settle(const Destination& destination);

// Returns the files at the destination that no unfinished attempt has written, sorted by name.
[[nodiscard]] std::vector<Entry> occupants(const Destination& destination);

// Says what the flag in a folder says. Only output that is written in place has one.
enum class Flagged : std::uint8_t {
  kNo,
  kClaimed,     // an attempt has begun or ended, and the folder's other files are as they were committed
  kUnfinished,  // the folder's files are being written, replaced or removed
  kUnreadable,  // the flag does not say by whom, or how far it got
};

[[nodiscard]] Flagged flag_in(const Location& folder);

[[nodiscard]] inline bool is_flagged(const Location& folder) {
  return flag_in(folder) >= Flagged::kUnfinished;
}

// Removes the files `replaced` of a folder, such that a reader finds all of them or knows that they are
// going. With a name in `aside`, they move to that folder beside this one. Returns false, and changes
// nothing, if another process has changed those files or is about to.
bool withdraw(const Destination& destination, const std::string& aside = {});

// Removes what killed attempts have left, and what Orbax has left under the same temporary name. An attempt
// that holds its lock, or that can be resumed, stays.
void clear_attempts(const Destination& destination);

// Returns whether a file's name carries the id of a save.
[[nodiscard]] bool is_named_by_id(std::string_view name);

class Staging {
 public:
  // An unfinished attempt that has a journal.
  struct Earlier {
    Location journal;
    std::string attempt_name;  // empty if this release cannot resume it
  };

  enum class Role : std::uint8_t {
    kFresh,    // clears what earlier attempts have left
    kResumed,  // continues the attempt `attempt_name`, and keeps its files if it fails
    kGuest,    // adds files to the attempt `attempt_name`; commit() only makes them durable
  };

  [[nodiscard]] static std::optional<Earlier> find_earlier(const Destination& destination);

  // Throws Error if the destination has other files than `replaced`, or if an attempt holds its lock.
  explicit Staging(const Destination& destination, Role role = Role::kFresh,
                   const std::string& attempt_name = {});
  Staging(const Staging&) = delete;
  // Removes what was not committed, unless keep() was called.
  ~Staging();

  // Returns the identity of the save. An attempt that resumes has the same id.
  [[nodiscard]] const std::string& id() const;
  // Returns a file name that no other save uses. Such a file never has to be moved or copied into a bucket's
  // folder.
  [[nodiscard]] std::string unique_name(std::string_view ending) const;
  [[nodiscard]] std::string attempt_name() const;
  // Returns a folder for the caller's own records. It lasts as long as the files that they describe.
  [[nodiscard]] Location journal() const;
  // Returns the folder that has the unfinished files below it.
  [[nodiscard]] Location root() const;
  // Returns where a file is until the commit.
  [[nodiscard]] Location place_of(const std::string& name) const;
  // Returns false if a file cannot be made durable in parts at a bearable cost.
  [[nodiscard]] bool flushes_parts() const;

  // Leaves the files for a later attempt if this one fails. Returns false if there is nothing to resume from.
  bool keep();

  // Returns `error`, or an Error that says that the place has been taken over. After a takeover every write
  // fails, with a cause that would mislead.
  [[nodiscard]] Error cause_of(const Error& error) const;

  // The methods below are safe to call from any thread. Finish each file before the commit.

  // Announces the names and sizes of files that will be written, by guests too. A name that ends in a slash
  // stands for a file of any size, or for all below it.
  void announce(const std::vector<Entry>& files);
  [[nodiscard]] std::unique_ptr<OutputFile> create(const std::string& name, std::int64_t size);
  [[nodiscard]] std::unique_ptr<OutputFile> join(const std::string& name, std::int64_t size);
  // Counts a file that an earlier attempt or another process has written as part of the output.
  void adopt(const std::string& name);
  // A file that is not announced may be held back until the commit. The last one that is put
  // appears after all others, and only commit markers follow it.
  void put(const std::string& name, Bytes content);
  void put(const std::string& name, std::string_view content) {
    put(name, std::as_bytes(std::span(content)));
  }

  // Makes the names of the files that were made so far durable. Throws Error if the place has been taken
  // over.
  void sync();
  // Throws Error if the place has been taken over, or if it would replace a file that is not among
  // `replaced`.
  void commit();
  // In a bucket, removes the files with the save's id that were neither made nor adopted here: what a killed
  // attempt or a lost guest wrote in vain. Call it after commit(), when nobody can resume with them. A
  // failure only leaves them there.
  void remove_unadopted();

  class Method;

 private:
  std::unique_ptr<Method> method_;
};

}  // namespace tensorferry
