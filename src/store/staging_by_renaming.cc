// Each attempt writes into a folder of its own, in a container beside the destination:
//
//   DST.orbax-checkpoint-tmp/attempt-ID-TOKEN/
//     lock      is there for as long as the attempt may commit
//     out/      becomes DST
//     JOURNAL/  the caller's own records
//     plan      the files of the old output and of the new one, written before the old one is touched
//     old       the old output, where it cannot be exchanged with the new one
//
// A lock only spares a live attempt from being ended. What keeps two attempts apart is a rename: the newer
// one moves the other's folder into its own. That fails if its own was moved first, so exactly one of them is
// left, and only that one has an `out` to commit.
#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "store/staging_method.h"

namespace tensorferry::by_renaming {
namespace {

using Role = Staging::Role;

constexpr std::string_view kAttemptPrefix = "attempt-";
constexpr const char* kLockFile = "lock";
constexpr const char* kOldOutput = "old";

Location container_of(const Destination& destination) {
  return {destination.place.store, destination.place.path + std::string(kUnfinishedSuffix)};
}

bool is_attempt(const Entry& entry) {
  return entry.is_folder && !entry.is_link && is_attempt_name(entry.name);
}

std::vector<Location> attempts_in(const Location& folder) {
  std::vector<Location> attempts;
  for (const Entry& entry : list_if_present(folder)) {
    if (is_attempt(entry)) attempts.push_back(folder / entry.name);
  }
  return attempts;
}

bool is_running(const Location& attempt) {
  const Location lock = attempt / kLockFile;
  return !lock.store->lock(lock.path) && lock.is_file();
}

// Locks the attempt. Returns null if it is locked already, or if a rival has removed its folder.
auto lock_unless_cleared(const Location& attempt) -> decltype(attempt.store->lock({})) {
  try {
    return attempt.store->lock((attempt / kLockFile).path);
  } catch (const Error&) {
    if (attempt.stat()) throw;
    return nullptr;
  }
}

bool has_journal(const Location& attempt) {
  // An attempt that was interrupted just after its commit still has its journal, but no output.
  return (attempt / kLockFile).is_file() && (attempt / kJournalFolder).is_folder() &&
         (attempt / kStagedFolder).is_folder();
}

// Returns whether the attempt had begun to change the destination.
bool was_switching(const Location& attempt) {
  return (attempt / kPlanFile).stat() || (attempt / kOldOutput).stat() ||
         std::ranges::any_of(attempts_in(attempt), was_switching);
}

class Attempt final : public Staging::Method {
 public:
  Attempt(const Destination& destination, Role role, const std::string& attempt_name)
      : Method(destination, role) {
    id = role == Role::kFresh ? new_token() : split(attempt_name, '-')[1];
    name_ = role == Role::kGuest ? attempt_name : new_name();
    if (role != Role::kGuest || folder().is_folder()) return;
    throw advise(invalid("this process does not see {}, which another has made", folder().shown()),
                 "the processes do not share that file system.");
  }

  // Makes the attempt's folder, or takes over the folder of `resumed`, and clears the others. Returns false
  // if folders cannot be renamed.
  bool begin(const std::string& resumed = {}) {
    if (container_.is_file())
      throw invalid("cannot write {}: {} is a file", place_.shown(), container_.shown());
    if (std::ranges::any_of(attempts_in(container_), is_running)) throw taken_over(destination);
    const Location first = container_ / (resumed.empty() ? new_name() : resumed);
    try {
      if (resumed.empty()) store_.create((first / kLockFile).path, 0)->close();
      lock_ = lock_unless_cleared(first);
      const Renamed outcome = lock_ ? store_.rename(first.path, folder().path) : Renamed::kAbsent;
      if (outcome == Renamed::kUnsupported && resumed.empty()) return abandon(first), false;
      if (outcome != Renamed::kDone) throw taken_over(destination);
    } catch (const Error&) {
      if (resumed.empty()) abandon(first);
      throw;
    }
    or_give_up([&] { clear_others(); });
    return true;
  }

  void prepare_output() {
    or_give_up([&] {
      require_nothing_appeared();
      if (destination.kind == Destination::Kind::kFile || !place_.is_folder()) return;
      // The mode and the group come first, so that a private folder's new files are never open to others.
      store_.copy_permissions(place_.path, folder().path);
      keeps_permissions_ = true;
    });
  }

  [[nodiscard]] std::string attempt_name() const override { return name_; }
  [[nodiscard]] Location folder() const override { return container_ / name_; }
  [[nodiscard]] Location root() const override { return container_; }

  // Checks the lock file, because a write may have recreated the folder, but no write recreates the lock.
  void require_owner() override {
    if ((folder() / kLockFile).is_file()) return;
    can_resume = false;
    throw taken_over(destination);
  }

  void commit() override {
    if (role == Role::kGuest) return sync_names();
    as_owner([&] {
      sync_names();
      if (destination.kind == Destination::Kind::kFile) return commit_file();
      if (keeps_permissions_) store_.copy_permissions(place_.path, staged().path);
      if (!destination.replaced.empty()) require_nothing_appeared();
      const Renamed outcome = destination.replaced.empty() ? move_in() : replace_folder();
      if (outcome == Renamed::kUnsupported) return commit_in_place();
      if (outcome == Renamed::kTaken) throw appeared(destination, "");
      if (outcome == Renamed::kAbsent) throw taken_over(destination);
    });
    can_resume = false;
    sync_above(container_);
    clean_up();
  }

  // Returns false if the folder cannot be renamed.
  bool withdraw(const std::string& aside) {
    Renamed outcome = Renamed::kDone;
    or_give_up([&] {
      as_owner([&] {
        const std::vector<Entry> now = occupants(destination);
        if (first_not_in(destination.replaced, now) != nullptr) throw appeared(destination, "");
        if (aside.empty() && now.size() > destination.replaced.size()) {
          outcome = Renamed::kUnsupported;
          return;
        }
        aside.empty() ? write_plan() : sync_above(old());
        require_owner();
        outcome = store_.rename(place_.path, old().path);
        if (outcome == Renamed::kDone && !aside.empty())
          outcome = store_.rename(old().path, (place_.parent() / aside).path);
        if (outcome == Renamed::kAbsent || outcome == Renamed::kTaken) throw taken_over(destination);
        store_.sync(place_.parent().path);
      });
    });
    clean_up();
    return outcome == Renamed::kDone;
  }

  void clean_up() override {
    is_over = true;
    try {
      dispose(folder());
    } catch (const Error&) {
      // An attempt that has taken the folder over continues its removal.
      if (folder().stat()) throw;
    }
    remove_container();
  }

 private:
  [[nodiscard]] std::string new_name() const {
    return fmt::format("{}{}-{}", kAttemptPrefix, id, new_token());
  }
  [[nodiscard]] Location staged() const { return folder() / kStagedFolder; }
  [[nodiscard]] Location old() const { return folder() / kOldOutput; }
  [[nodiscard]] Location sidecar() const { return {place_.store, place_.path + kSidecarEnding}; }

  void abandon(const Location& attempt) {
    lock_.reset();
    store_.remove(attempt.path);
    remove_container();
  }

  // An attempt that has just begun has an empty folder, which must stay.
  void remove_container() {
    if (list_if_present(container_).empty()) store_.remove_empty(container_.path);
  }

  // Runs `work`, and throws Contended if it failed because of a takeover. Once an attempt's folder has been
  // moved, every call fails with a cause that would mislead.
  void as_owner(const std::function<void()>& work) try { work(); } catch (const Error&) {
    require_owner();
    throw;
  }

  void clear_others() {
    as_owner([&] {
      for (const Location& other : attempts_in(container_)) {
        if (other.name() != name_) std::ignore = store_.rename(other.path, (folder() / other.name()).path);
      }
      require_owner();
      const std::vector<Location> others = attempts_in(folder());
      // The move must be durable before a file is removed, or a power cut could bring back a journal without
      // its files.
      if (!others.empty()) sync_above(others.front());
      for (const Location& other : others) dispose(other);
    });
    // tensorferry 0.1 wrote a conversion into the container itself, which a journal there shows.
    if (!(container_ / kJournalFolder).is_folder()) return;
    for (const Entry& entry : container_.list()) {
      if (!is_attempt(entry) && entry.name != kJournalFolder) store_.remove((container_ / entry.name).path);
    }
    store_.remove((container_ / kJournalFolder).path);
  }

  void require_nothing_appeared() {
    std::vector<Entry> now = occupants(destination);
    if (const Entry* foreign = first_not_in(now, destination.replaced))
      throw appeared(destination, foreign->name);
    destination.replaced = std::move(now);
  }

  void write_plan() {
    remove_journal();
    write_lists(folder() / kPlanFile,
                {{kOldOutput, destination.replaced}, {kStagedFolder, staged().list_files()}});
    sync_above(folder() / kPlanFile);
  }

  Renamed move_in() {
    require_owner();
    return store_.rename(staged().path, place_.path);
  }

  Renamed replace_folder() {
    write_plan();
    require_owner();
    const Renamed exchanged = store_.exchange(staged().path, place_.path);
    if (exchanged != Renamed::kUnsupported) return exchanged;
    const Renamed moved_out = store_.rename(place_.path, old().path);
    return moved_out == Renamed::kDone ? move_in() : moved_out;
  }

  // Commits file by file, for a folder that turns out not to be renamable, such as one in a container image.
  void commit_in_place() {
    remove_journal();
    undo_or_sweep(folder(), false);
    const std::unique_ptr<Method> inner = in_place::stage(destination, Role::kFresh, {});
    inner->or_give_up([&] {
      for (const Entry& file : staged().list_files()) {
        if (!store_.move_file((staged() / file.name).path, inner->place_of(file.name).path,
                              refuse(file.name)))
          throw taken_over(destination);
        inner->adopt(file.name);
      }
      require_owner();
      inner->last_put = last_put;
      inner->commit();
    });
  }

  // The old sidecar describes the old file, so it is moved away first. The new one follows in dispose().
  void commit_file() {
    const std::string name = place_.name();
    require_nothing_appeared();
    store_.copy_permissions(place_.path, (staged() / name).path);
    write_plan();
    require_owner();
    if (find_file(destination.replaced, sidecar().name()) != nullptr) {
      if (store_.rename(sidecar().path, old().path) != Renamed::kDone) throw taken_over(destination);
      sync_above(old());
    }
    const auto approve = [&](const std::optional<Entry>& found) {
      const Entry* replaced = find_file(destination.replaced, name);
      if (!found || replaced == nullptr || !is_same_file(*found, *replaced))
        throw appeared(destination, name);
    };
    if (!store_.move_file((staged() / name).path, place_.path, approve)) throw taken_over(destination);
  }

  [[nodiscard]] Approval refuse(const std::string& name) const {
    return [this, name](const std::optional<Entry>& /*found*/) { throw appeared(destination, name); };
  }

  // Removes an attempt's folder, after it has given back all that is not the attempt's to remove.
  void dispose(const Location& attempt) {
    for (const Location& inner : attempts_in(attempt)) dispose(inner);
    if ((attempt / kJournalFolder).stat()) {
      store_.remove((attempt / kJournalFolder).path);
      try {
        if ((attempt / kStagedFolder).stat()) store_.sync(attempt.path);
      } catch (const Error&) {
        // A full disk may fail the sync, and then it matters most that the rest is removed.
      }
    }
    undo_or_sweep(attempt, true);
    for (const Entry& entry : list_if_present(attempt)) {
      if (entry.name != kLockFile) store_.remove((attempt / entry.name).path);
    }
    // NFS keeps a removed file that is still open under another name, so the lock is closed first.
    if (attempt.path == folder().path) lock_.reset();
    store_.remove(attempt.path);
  }

  // Puts the old output back if the new one has not taken its place. Then, if `sweeps` is set, removes
  // whichever is left.
  void undo_or_sweep(const Location& attempt, bool sweeps) {
    const Location out = attempt / kStagedFolder;
    const Location old = attempt / kOldOutput;
    std::optional<FileLists> plan = read_lists(attempt / kPlanFile);
    if (!plan && !old.stat()) return;
    if (destination.kind == Destination::Kind::kFile)
      return pair_sidecar(attempt, plan.value_or(FileLists()));
    if (old.stat() && (!plan || out.stat()) && store_.rename(old.path, place_.path) == Renamed::kTaken) {
      throw advise(
          io_error("the old content of {} is in {}, and cannot go back", place_.shown(), old.shown()),
          "a job was cut while it replaced that folder, and other files have been put there since.",
          "move the one or the other away");
    }
    // Nothing is removed until the renames are durable.
    store_.sync(attempt.path);
    store_.sync(place_.parent().path);
    if (!plan || !sweeps) return;
    for (const Location& swept : {old, out}) {
      for (const auto& [word, files] : *plan) store_.remove_files(swept.path, files);
      // What is left was put into the old folder at the last moment.
      const std::vector<Entry> left = swept.list_files();
      for (const Entry& file : left) give_back(swept / file.name, file.name);
      sync_folders_of(place_, left);
      if (!left.empty()) store_.sync(place_.parent().path);
    }
  }

  void give_back(const Location& file, const std::string& name) {
    try {
      store_.move_file(file.path, (place_ / name).path, refuse(name));
    } catch (const Contended&) {
      const std::string other = displaced_name(name, id);
      store_.move_file(file.path, (place_ / other).path, refuse(other));
    }
  }

  // Gives the file at the destination its own sidecar, whether it is the old file or the new one.
  void pair_sidecar(const Location& attempt, FileLists plan) {
    const std::optional<Entry> now = place_.stat();
    const bool is_new = !(attempt / kStagedFolder / place_.name()).stat();
    const Entry* planned = find_file(plan[is_new ? kStagedFolder : kOldOutput], place_.name());
    if (!now || planned == nullptr || !is_same_file(*now, *planned)) return;
    store_.sync(place_.parent().path);
    const Location own = is_new ? attempt / kStagedFolder / sidecar().name() : attempt / kOldOutput;
    if (store_.rename(own.path, sidecar().path) == Renamed::kDone) store_.sync(place_.parent().path);
  }

  const Location place_ = destination.place;
  const Location container_ = container_of(destination);
  std::string name_;
  std::shared_ptr<void> lock_;
  bool keeps_permissions_ = false;
};

// Clears the other attempts, as a new one would.
void clear_all(const Destination& destination) {
  Attempt sweeper(destination, Role::kFresh, {});
  if (sweeper.begin()) sweeper.clean_up();
}

}  // namespace

bool is_attempt_name(const std::string& attempt_name) {
  const std::vector<std::string> words = split(attempt_name, '-');
  return attempt_name.starts_with(kAttemptPrefix) && words.size() == 3 && is_token(words[1]) &&
         is_token(words[2]);
}

std::unique_ptr<Staging::Method> stage(const Destination& destination, Role role,
                                       const std::string& attempt_name) {
  auto attempt = std::make_unique<Attempt>(destination, role, attempt_name);
  if (role == Role::kGuest) return attempt;
  if (!attempt->begin(role == Role::kResumed ? attempt_name : "")) return nullptr;
  attempt->prepare_output();
  return attempt;
}

std::optional<Staging::Earlier> find_earlier(const Destination& destination) {
  const Location container = container_of(destination);
  for (const Location& attempt : attempts_in(container)) {
    if (has_journal(attempt)) return Staging::Earlier{attempt / kJournalFolder, attempt.name()};
  }
  if ((container / kJournalFolder).is_folder()) return Staging::Earlier{container / kJournalFolder};
  return std::nullopt;
}

void settle(const Destination& destination) {
  if (std::ranges::any_of(attempts_in(container_of(destination)), was_switching)) clear_all(destination);
}

bool withdraw(const Destination& destination, const std::string& aside) {
  Attempt attempt(destination, Role::kFresh, {});
  return attempt.begin() && attempt.withdraw(aside);
}

void clear_attempts(const Destination& destination) {
  const Location container = container_of(destination);
  if (!container.is_folder() || find_earlier(destination)) return;
  for (const Entry& entry : list_if_present(container)) {
    if (!is_attempt(entry)) container.store->remove((container / entry.name).path);
  }
  clear_all(destination);
}

}  // namespace tensorferry::by_renaming
