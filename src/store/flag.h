// Records who may write a destination that cannot be renamed, and which of its files unfinished attempts have
// written.
//
// The Flag is a small file that changes only by compare-and-swap. It names the attempt that owns the place,
// and those that it has taken over from. Each of these has a folder of records beside the flag, in which it
// lists a file before it writes it. A Stock is the destination's files, sorted by those lists. A switch is
// the replacement or removal of old files: it is planned in full before it begins, so any process can
// complete it.
#pragma once

#include "store/staging_method.h"

namespace tensorferry {

struct Flag {
  enum class Phase : std::uint8_t {
    kWriting,    // files are written under their final names
    kStaging,    // files are written into the folder of records
    kClearing,   // the owner is removing its files, so nobody can resume it
    kSwitching,  // the owner has committed, and its plan is being carried out
    kDone,       // the owner has committed, and only its records are left to remove
  };

  Phase phase = Phase::kClearing;
  std::string token;             // the token of the owning attempt
  std::vector<std::string> ids;  // the id of the owner's save, and then the ids of those before it

  // Returns the phase, the token, the ids and their CRC-32C, as words.
  [[nodiscard]] std::string text() const;
  // Returns nullopt if `text` is not a flag of this release.
  [[nodiscard]] static std::optional<Flag> parse(const std::string& text);
};

[[nodiscard]] Location flag_file(const Destination& destination);
[[nodiscard]] Location records_folder(const Destination& destination, const std::string& id);
[[nodiscard]] bool has_flag_or_records(const Destination& destination);

[[nodiscard]] std::optional<std::string> read_flag(const Destination& destination);
// Works like flag_in(), for a single file too.
[[nodiscard]] Flagged flag_of(const Destination& destination);
// Completes the work of an owner that has committed, and then returns the flag's text.
std::optional<std::string> settled_flag(const Destination& destination);

// In a folder of records, the pages that list files begin with one of these.
inline constexpr std::string_view kNamesPage = "names-";     // files under their final names
inline constexpr std::string_view kStagedPage = "staging-";  // files in the folder of records

// The files that some saves have announced. A save that has no page left has none, not even those with its
// id.
class Announced {
 public:
  Announced() = default;
  Announced(const Destination& destination, std::span<const std::string> ids);

  void add(const std::vector<Entry>& files);
  [[nodiscard]] bool covers(const std::string& name, std::int64_t size) const;
  // A save announces its last file, the sidecar, with the CRC-32C as its tag. Returns whether two reads show
  // that the file `name` is another save's.
  [[nodiscard]] bool has_other_content(const Location& base, const std::string& name) const;
  // Drops the unfinished uploads of the files, which no listing shows.
  void drop_uploads(const Destination& destination) const;

 private:
  std::set<std::string> ids_;
  std::set<std::pair<std::string, std::int64_t>> files_;
  std::set<std::string, std::less<>> folders_;
  std::map<std::string, std::set<std::string>> crcs_;
  std::vector<std::string> staged_paths_;
};

struct Stock {
  std::vector<Entry> occupants;
  std::vector<Entry> leftovers;  // files of the saves that `ids` or the flag names
  std::vector<Entry> records;    // files in the folders of records; the flag is not among them
  Announced announced;
};

// Lists and classifies the destination's files. Without `ids`, it takes them from the flag.
[[nodiscard]] Stock take_stock(const Destination& destination,
                               const std::optional<std::vector<std::string>>& ids = std::nullopt);

// These name the lists of a switch's plan.
inline constexpr const char* kRemoved = "removed";  // old files, as they were listed
inline constexpr const char* kMoved = "moved";      // staged files
inline constexpr const char* kLast = "last";        // the staged file that follows the others
inline constexpr const char* kAside = "aside";      // the folder that takes the old files

// If `flag` is in kSwitching, carries out its plan. Then, in kDone too, removes the records and the flag.
void finish_commit(const Destination& destination, const Flag& flag);

// Calls `write` for each of `files`, concurrently where the store allows. `last` comes after the others, then
// the items' commit markers, and then the step's. `before_vouching` is called once, before any of those.
void in_commit_order(const Location& base, const std::vector<Entry>& files, const std::string& last,
                     const std::function<void(const Entry&)>& write,
                     std::function<void()> before_vouching = {});

}  // namespace tensorferry
