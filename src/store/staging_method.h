// The ways in which a Staging makes its files the destination, and what they share. A disk gets a folder
// that is renamed. A store or a folder that cannot be renamed is written in place, under a flag
// (store/flag.h). A folder that is lent needs neither.
#pragma once

#include <map>
#include <mutex>

#include "store/staging.h"

namespace tensorferry {

// The sidecar of a single file has that file's name with this ending.
inline constexpr const char* kSidecarEnding = ".tensorferry.json";

// These are names in an attempt's own folder.
inline constexpr const char* kStagedFolder = "out";
inline constexpr const char* kJournalFolder = ".orbax-checkpoint-tmp-journal";
inline constexpr const char* kPlanFile = "plan";

// Another process has taken the destination over, or has changed its files.
struct Contended : Error {
  explicit Contended(const Error& error) : Error(error) {}
};

[[nodiscard]] Contended taken_over(const Destination& destination);
[[nodiscard]] Contended appeared(const Destination& destination, const std::string& name);

// Returns 16 random hexadecimal digits.
[[nodiscard]] std::string new_token();
[[nodiscard]] bool is_token(std::string_view text);
// Returns the id in a name that is_named_by_id().
[[nodiscard]] std::string id_in(const std::string& name);
// Returns the new name for somebody else's file that is in the way of a commit.
[[nodiscard]] std::string displaced_name(const std::string& name, const std::string& id);

// Named lists of files, which an attempt records for whoever has to finish or clear it.
using FileLists = std::map<std::string, std::vector<Entry>>;

void write_lists(const Location& file, const FileLists& lists);
// Returns nullopt if the file is absent, or was not written to its end.
[[nodiscard]] std::optional<FileLists> read_lists(const Location& file);

// Returns the entry of that name, or null. `files` is sorted by name.
[[nodiscard]] const Entry* find_file(const std::vector<Entry>& files, const std::string& name);
// Returns the first of `files` that `known` does not have unchanged, or null. `known` is sorted by name.
[[nodiscard]] const Entry* first_not_in(const std::vector<Entry>& files, const std::vector<Entry>& known);

[[nodiscard]] bool is_marker(std::string_view name);

// These are for what another attempt may remove at any moment.
[[nodiscard]] std::optional<std::string> read_if_present(const Location& file, std::int64_t limit);
void sync_if_present(const Location& folder);

// Removes the folders below `base` that the removal of `files` has left empty.
void prune(const Location& base, const std::vector<Entry>& files);
// Syncs the folders that hold `files`, as far as they exist.
void sync_folders_of(const Location& base, const std::vector<Entry>& files);
// Syncs the folders above `folder` that we could have made.
void sync_above(const Location& folder);

class Staging::Method {
 public:
  Method(Destination destination, Role role) : destination(std::move(destination)), role(role) {}
  Method(const Method&) = delete;
  virtual ~Method() = default;

  [[nodiscard]] virtual std::string attempt_name() const = 0;
  // Returns the attempt's own folder.
  [[nodiscard]] virtual Location folder() const = 0;
  [[nodiscard]] virtual Location root() const { return folder(); }
  [[nodiscard]] virtual Location place_of(const std::string& name) const {
    return folder() / kStagedFolder / name;
  }
  [[nodiscard]] virtual bool flushes_parts() const { return true; }

  virtual void announce(const std::vector<Entry>& /*files*/) {}
  [[nodiscard]] virtual std::unique_ptr<OutputFile> open(const std::string& name, std::int64_t size,
                                                         bool joins);
  // Returns whether the file is one that commit() is to write.
  virtual bool holds_back(const std::string& /*name*/, Bytes /*content*/) { return false; }
  void adopt(const std::string& name);
  void remove_unadopted();
  void note_put(const std::string& name, Bytes content);

  // Throws Contended if the place has been taken over.
  virtual void require_owner() = 0;
  void sync();
  virtual void commit() = 0;
  // Removes what was not committed.
  virtual void clean_up() = 0;
  // Ends an attempt that has not committed: it cleans up, unless its files are kept for a later one.
  void give_up() noexcept;

  // Runs `work`, and gives up if that throws. It covers the time before a Staging owns this object, whose
  // destructor would give up.
  template <class Work>
  std::invoke_result_t<Work> or_give_up(const Work& work) {
    const auto on_exit = [errors = std::uncaught_exceptions()](Method* method) {
      if (std::uncaught_exceptions() > errors) method->give_up();
    };
    const std::unique_ptr<Method, decltype(on_exit)> guard(this, on_exit);
    return work();
  }

  Destination destination;
  const Role role;
  std::string id;                       // identifies the save
  std::string token = new_token();      // identifies this attempt at the save
  bool is_over = role == Role::kGuest;  // nothing is left for this process to clean up
  bool is_kept = role == Role::kResumed;
  bool can_resume = true;

  // The last file that was put, commit markers aside. mutex_ guards it while files are being written.
  struct {
    std::string name;
    std::uint32_t crc = 0;
  } last_put;

 protected:
  // Makes the names of the staged files durable, up to the staged folder itself.
  void sync_names();
  void remove_journal();

  Store& store_ = *destination.place.store;
  std::mutex mutex_;

 private:
  std::set<std::string> unsynced_;  // folders with new names in them; guarded by mutex_
  std::set<std::string> adopted_;   // in a bucket, the names with an id; guarded by mutex_
  std::mutex syncing_;
  bool is_folder_durable_ = false;  // guarded by syncing_
};

namespace by_renaming {

// Returns null, and leaves nothing, if the file system turns out not to rename folders.
[[nodiscard]] std::unique_ptr<Staging::Method> stage(const Destination& destination, Staging::Role role,
                                                     const std::string& attempt_name);
[[nodiscard]] bool is_attempt_name(const std::string& attempt_name);
[[nodiscard]] std::optional<Staging::Earlier> find_earlier(const Destination& destination);
void settle(const Destination& destination);
// Returns false if the folder cannot be renamed, or has files that are to stay.
[[nodiscard]] bool withdraw(const Destination& destination, const std::string& aside);
void clear_attempts(const Destination& destination);

}  // namespace by_renaming

namespace in_place {

[[nodiscard]] std::unique_ptr<Staging::Method> stage(const Destination& destination, Staging::Role role,
                                                     const std::string& attempt_name);
[[nodiscard]] std::optional<Staging::Earlier> find_earlier(const Destination& destination);
void withdraw(const Destination& destination, const std::string& aside);
void clear_attempts(const Destination& destination);

}  // namespace in_place

[[nodiscard]] std::unique_ptr<Staging::Method> stage_in_lent_folder(const Destination& destination,
                                                                    Staging::Role role,
                                                                    const std::string& attempt_name);
}  // namespace tensorferry
