// Carries out the plan of a commit that replaces or removes files in place. Several processes may do that at
// once, and one of them may be very late: each step acts only on a file as the plan has it, or on a staged
// one.
#include <algorithm>

#include "core/parallel.h"
#include "store/flag.h"

namespace tensorferry {
namespace {

// Is thrown to abort a move whose target is a file that must stay.
struct TargetIsTaken : std::exception {};

void refuse_to_replace(const std::optional<Entry>& found) {
  if (found) throw TargetIsTaken();
}

class Switch {
 public:
  Switch(const Destination& destination, const std::string& id, FileLists plan)
      : base_(destination.base()),
        staged_(records_folder(destination, id) / kStagedFolder),
        id_(id),
        removed_(std::move(plan[kRemoved])),
        moved_(std::move(plan[kMoved])),
        last_(plan[kLast].empty() ? "" : plan[kLast].front().name),
        aside_(plan[kAside].empty() ? "" : plan[kAside].front().name) {}

  void run() {
    // Files that vouch for others, such as commit markers, are removed first, so that tools which do not know
    // the flag see no mix of old and new either.
    const bool has_markers = std::ranges::any_of(moved_, is_marker, &Entry::name);
    std::vector<Entry> vouching;
    std::vector<Entry> others;
    for (const Entry& file : removed_) {
      if (is_marker(file.name) || (file.name == last_ && !has_markers)) {
        vouching.push_back(file);
      } else if (find_file(moved_, file.name) == nullptr) {
        others.push_back(file);
      }
    }
    std::ranges::sort(vouching, {}, [](const Entry& file) { return file.name.size(); });
    for (const Entry& file : vouching) take_away({file});
    take_away(others);
    prune(base_, removed_);
    in_commit_order(base_, moved_, last_, [&](const Entry& file) { move_in(file); });
  }

 private:
  void take_away(const std::vector<Entry>& files) {
    if (!aside_.empty()) {
      const Location aside = base_.parent() / aside_;
      parallel_for(files.size(), requests_in_flight(base_), [&](std::size_t i) {
        const Location file = base_ / files[i].name;
        // A late process must not move the file of a newer save, which has the same name.
        const std::optional<Entry> now = file.stat();
        try {
          if (files[i].is_link || (now && is_same_file(*now, files[i])))
            store_.move_file(file.path, (aside / files[i].name).path, refuse_to_replace);
        } catch (const TargetIsTaken&) {
          // Another process has moved it.
        }
        // Every target ends up taken, even by a stand-in, which stops a process that is held up just before
        // its move.
        if (const Location target = aside / files[i].name; !target.stat() && !files[i].is_link)
          std::ignore = store_.compare_and_swap(target.path, std::nullopt, "This file was gone already.\n");
      });
      sync_folders_of(aside, files);
      sync_above(aside);
    }
    store_.remove_files(base_.path, files);
    sync_folders_of(base_, files);
  }

  void move_in(const Entry& file) {
    const Location from = staged_ / file.name;
    const Location to = base_ / file.name;
    // A slow attempt whose folder was resumed may stage a file anew, after the planned one has been moved in.
    const auto is_as_planned = [&] { return is_same_file(from.stat().value_or(Entry{.size = -1}), file); };
    // A file of the same size is the copy that an interruption has left, as long as the staged one is still
    // there.
    const auto approve = [&](const std::optional<Entry>& found) {
      const Entry* old = find_file(removed_, file.name);
      if (!found || (old != nullptr && is_same_file(*found, *old))) return;
      if (found->size != file.size || !is_as_planned()) throw TargetIsTaken();
    };
    try {
      store_.move_file(from.path, to.path, approve);
    } catch (const TargetIsTaken&) {
      if (!is_as_planned()) return;
      // The commit cannot be taken back, so what somebody has put there since gets another name.
      store_.move_file(to.path, (base_ / displaced_name(file.name, id_)).path,
                       [](const std::optional<Entry>&) {});
      store_.move_file(from.path, to.path, [](const std::optional<Entry>&) {});
    }
  }

  const Location base_;
  Store& store_ = *base_.store;
  const Location staged_;
  const std::string id_;
  const std::vector<Entry> removed_;
  const std::vector<Entry> moved_;
  const std::string last_;
  const std::string aside_;
};

}  // namespace

void finish_commit(const Destination& destination, const Flag& flag) {
  Store& store = *destination.place.store;
  Flag done = flag;
  done.phase = Flag::Phase::kDone;
  if (flag.phase == Flag::Phase::kSwitching) {
    const Location file = records_folder(destination, flag.ids.front()) / kPlanFile;
    std::optional<FileLists> plan = read_lists(file);
    if (read_flag(destination) != flag.text()) return;
    // A plan is removed only once it has been carried out, or once its attempt has lost the place.
    if (plan) Switch(destination, flag.ids.front(), std::move(*plan)).run();
    if (!store.compare_and_swap(flag_file(destination).path, flag.text(), done.text())) return;
  }
  for (const std::string& id : flag.ids) store.remove(records_folder(destination, id).path);
  std::ignore = store.compare_and_swap(flag_file(destination).path, done.text(), std::nullopt);
}

}  // namespace tensorferry
