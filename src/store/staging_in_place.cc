// These attempts write inside the destination, under its flag.
//
// Into an empty place in a bucket, files are written under their final names, each announced first and none
// over another's. Anywhere else they are staged in the attempt's records and moved in at the end. Either way
// the commit is one compare-and-swap of the flag, which fails for an attempt that has been taken over.
#include <algorithm>
#include <atomic>

#include "core/error.h"
#include "core/lists.h"
#include "core/stopwatch.h"
#include "kernel/checksum.h"
#include "store/flag.h"

namespace tensorferry::in_place {
namespace {

using Role = Staging::Role;
using Phase = Flag::Phase;

// With this many ids, a flag still fits one sector.
constexpr std::size_t kMostIds = 24;
// No write is raced by a second one sooner than this.
constexpr double kSlowSwapSeconds = 4;

class Attempt final : public Staging::Method {
 public:
  Attempt(const Destination& destination, Role role, const std::string& attempt_name)
      : Method(destination, role) {
    const std::optional<Flag> earlier = Flag::parse(attempt_name);
    if (role != Role::kFresh && !earlier) throw taken_over(destination);
    flag_ = earlier.value_or(Flag{writes_directly() ? Phase::kWriting : Phase::kStaging, {}, {new_token()}});
    if (role != Role::kGuest) flag_.token = token;
    is_direct_ = flag_.phase == Phase::kWriting;
    id = flag_.ids.front();
    if (role != Role::kGuest || flag_file(destination).is_file()) return;
    throw advise(
        invalid("this process does not see {}, which another has made", flag_file(destination).shown()),
        "the processes do not share that file system.");
  }

  // Takes the flag, and clears what its earlier owners have left. Returns the other files at the destination.
  std::vector<Entry> begin(const std::string& resumed = {}) {
    take_flag(resumed);
    return or_give_up([&] {
      const std::vector<std::string> others(flag_.ids.begin() + 1, flag_.ids.end());
      Stock stock = take_stock(destination, others);
      // The listed files may be a newer owner's, unless the flag is still ours.
      const bool has_junk = !stock.leftovers.empty() || !stock.records.empty() || !others.empty();
      if (has_junk) require_owner();
      if (role == Role::kResumed) {
        own_ = Announced(destination, std::span(&id, 1));
        std::erase_if(stock.occupants, [&](const Entry& file) { return own_.covers(file.name, file.size); });
      }
      if (has_junk && role == Role::kFresh) clear(stock);
      return std::move(stock.occupants);
    });
  }

  void prepare_output(std::vector<Entry> now) {
    or_give_up([&] {
      if (const Entry* foreign = first_not_in(now, destination.replaced))
        throw appeared(destination, foreign->name);
      destination.replaced = std::move(now);
      if (store_.traits().renames) require_file_renames();
    });
  }

  [[nodiscard]] std::string attempt_name() const override { return flag_.text(); }
  [[nodiscard]] Location folder() const override { return records_folder(destination, id); }
  [[nodiscard]] Location root() const override {
    return is_direct_ || destination.kind == Destination::Kind::kFolder ? destination.place : folder();
  }

  [[nodiscard]] Location place_of(const std::string& name) const override {
    return is_direct_ || is_in_place(name) ? base_ / name : Method::place_of(name);
  }

  [[nodiscard]] bool flushes_parts() const override { return !is_mounted_bucket_; }

  void announce(const std::vector<Entry>& files) override {
    std::vector<Entry> fresh;
    for (const Entry& file : files) {
      if (is_new(file.name, file.size) && (is_direct_ || !file.name.ends_with('/'))) fresh.push_back(file);
    }
    // The first page is what makes the files with the save's id count as the attempt's.
    if ((fresh.empty() && has_page_) || role == Role::kGuest || store_.traits().renames) return;
    write_page(is_direct_ ? kNamesPage : kStagedPage, fresh);
  }

  std::unique_ptr<OutputFile> open(const std::string& name, std::int64_t size, bool joins) override {
    if (is_direct_ || is_in_place(name) || size > store_.traits().min_part_bytes)
      announce({{name, false, size}});
    if (is_in_place(name)) return Method::open(name, size, joins);
    // An attempt that was resumed has the same folder, and may be only slow.
    const Approval if_owner = [this](const std::optional<Entry>& /*found*/) { require_owner(); };
    return store_.create_if(place_of(name).path, size, joins, is_direct_ ? approval_for(name) : if_owner);
  }

  // Holds back markers, the index and files that were not announced in bulk. One page then announces them
  // all, and they are written in parallel.
  bool holds_back(const std::string& name, Bytes content) override {
    if (!is_direct_ || role == Role::kGuest) return false;
    const bool is_late = is_marker(name) || is_in_place(name) || !is_announced_in_bulk(name);
    if (!is_late) return false;
    const std::scoped_lock lock(mutex_);
    held_[name].assign(content.begin(), content.end());
    return true;
  }

  void require_owner() override {
    // A swap that changes nothing is one request, where reading a file takes three.
    const std::string text = flag_.text();
    if (store_.traits().is_remote && store_.compare_and_swap(flag_file(destination).path, text, text)) return;
    if (read_flag(destination) == text) return;
    can_resume = false;
    throw taken_over(destination);
  }

  void commit() override {
    sync_names();
    if (role == Role::kGuest) return;
    if (is_direct_) return write_held_files();
    require_owner();
    remove_journal();
    const std::vector<Entry> staged = (folder() / kStagedFolder).list_files();
    Stock stock = take_stock(destination, flag_.ids);
    if (const Entry* foreign = first_not_in(stock.occupants, destination.replaced))
      throw appeared(destination, foreign->name);
    std::erase_if(stock.leftovers, [&](const Entry& file) { return is_in_place(file.name); });
    if (stock.occupants.empty()) return move_staged_files(staged);
    append(stock.occupants, std::move(stock.leftovers));
    std::ranges::sort(stock.occupants, {}, &Entry::name);
    if (destination.kind == Destination::Kind::kFile)
      store_.copy_permissions(destination.place.path, place_of(destination.place.name()).path);
    FileLists plan{{kRemoved, std::move(stock.occupants)}, {kMoved, staged}};
    if (!last_put.name.empty()) plan[kLast] = {{last_put.name}};
    switch_by(plan);
  }

  void withdraw(const std::vector<Entry>& now, const std::string& aside) {
    or_give_up([&] {
      if (first_not_in(destination.replaced, now) != nullptr) throw appeared(destination, "");
      FileLists plan{{kRemoved, destination.replaced}};
      append(plan[kRemoved], std::move(doubtful_));
      std::ranges::sort(plan[kRemoved], {}, &Entry::name);
      if (!aside.empty()) plan[kAside] = {{aside}};
      switch_by(plan);
    });
    store_.remove_empty(destination.place.path);
  }

  void clean_up() override {
    is_over = true;
    if (!advance(Phase::kClearing)) return clean_up_as_loser();
    Stock stock = take_stock(destination, flag_.ids);
    require_owner();
    // If the destination has somebody else's files, those that earlier owners announced may be theirs too.
    // They stay, and so does the flag.
    bool has_doubt = false;
    if (!stock.occupants.empty() && flag_.ids.size() > 1) {
      Stock own = take_stock(destination, std::vector{id});
      has_doubt = own.leftovers.size() < stock.leftovers.size();
      if (has_doubt) stock = std::move(own);
    }
    std::erase_if(stock.leftovers, [&](const Entry& file) { return refused_.contains(file.name); });
    remove_leftovers(stock);
    for (const std::string& each : has_doubt ? std::vector{id} : flag_.ids)
      store_.remove(records_folder(destination, each).path);
    if (has_doubt) return;
    std::ignore = store_.compare_and_swap(flag_file(destination).path, flag_.text(), std::nullopt);
    if (made_the_folder_) store_.remove_empty(destination.place.path);
  }

 private:
  [[nodiscard]] bool writes_directly() const {
    return !store_.traits().renames && destination.replaced.empty();
  }

  // Returns whether a file goes straight to its final place. A name with the save's id collides with nothing,
  // and in a bucket a move would copy the file.
  [[nodiscard]] bool is_in_place(const std::string& name) const {
    return !store_.traits().renames && is_named_by_id(name) && id_in(name) == id;
  }

  bool is_new(const std::string& name, std::int64_t size) {
    const std::scoped_lock lock(mutex_);
    return !is_in_place(name) && !own_.covers(name, size);
  }

  bool is_announced_in_bulk(const std::string& name) { return !is_new(name, -1); }

  void take_flag(const std::string& resumed) {
    const Location file = flag_file(destination);
    const bool renames = store_.traits().renames;
    made_the_folder_ = renames && destination.kind == Destination::Kind::kFolder && !destination.place.stat();
    // In a bucket a look costs as much as a swap that fails, and most destinations have no flag.
    for (bool guesses = role == Role::kFresh && store_.traits().is_remote;; guesses = false) {
      // A rival that probes for folder renames makes a folder of this name, and so did tensorferry 0.1.
      if (renames && file.is_folder()) store_.remove(file.path);
      const std::optional<std::string> text = guesses ? std::nullopt : settled_flag(destination);
      if (role == Role::kResumed && text != resumed) throw taken_over(destination);
      if (role == Role::kFresh) {
        flag_.ids = Flag::parse(text.value_or("")).value_or(Flag()).ids;
        flag_.ids.insert(flag_.ids.begin(), id);
        flag_.ids.resize(std::min(flag_.ids.size(), kMostIds));
      }
      const Stopwatch swap;
      if (!store_.compare_and_swap(file.path, text, flag_.text())) continue;
      if (role == Role::kFresh && !renames && swap.seconds() >= kSlowSwapSeconds) change_id();
      return;
    }
  }

  // A slow request may have been sent twice, and the other copy may bring the flag back after the commit. It
  // then names a save that has announced nothing, so it gives nobody the right to remove this one's files.
  void change_id() {
    Flag next = flag_;
    next.ids.front() = new_token();
    if (!store_.compare_and_swap(flag_file(destination).path, flag_.text(), next.text()))
      throw taken_over(destination);
    flag_ = std::move(next);
    id = flag_.ids.front();
  }

  // Returns false if the place has been taken over.
  bool advance(Phase phase) {
    Flag next = flag_;
    next.phase = phase;
    if (!store_.compare_and_swap(flag_file(destination).path, flag_.text(), next.text())) return false;
    flag_ = std::move(next);
    return true;
  }

  // The pages of the earlier owners stay, since one of them may be only slow and go on writing.
  void clear(Stock& stock) {
    std::erase_if(stock.records, [&](const Entry& file) {
      const Location page = base_ / file.name;
      return (page.name().starts_with(kNamesPage) || page.name().starts_with(kStagedPage)) &&
             std::ranges::any_of(flag_.ids, [&](const std::string& each) {
               return page.parent().path == records_folder(destination, each).path;
             });
    });
    store_.remove_files(base_.path, stock.records);
    prune(base_, stock.records);
    // If the destination has somebody else's files, one with an announced name and size may still be theirs.
    if (!stock.occupants.empty()) {
      std::erase_if(stock.leftovers, [&](const Entry& file) {
        return !is_named_by_id(file.name) && (doubtful_.push_back(file), true);
      });
    }
    remove_leftovers(stock);
  }

  void remove_leftovers(Stock& stock) {
    stock.announced.drop_uploads(destination);
    const auto others = std::partition(stock.leftovers.begin(), stock.leftovers.end(),
                                       [](const Entry& file) { return is_marker(file.name); });
    store_.remove_files(base_.path, std::span(stock.leftovers.begin(), others));
    store_.remove_files(base_.path, std::span(others, stock.leftovers.end()));
    prune(base_, stock.leftovers);
    sync_folders_of(base_, stock.leftovers);
  }

  // Cleans up after a takeover. An owner clears the files of earlier owners once it has ended, so the loser
  // has to remove what lands later.
  void clean_up_as_loser() {
    if (may_have_committed_) return;
    const std::optional<std::string> text = read_flag(destination);
    const std::optional<Flag> owner = Flag::parse(text.value_or(""));
    const bool has_ended =
        !text || (owner && (owner->phase == Phase::kClearing || owner->phase == Phase::kDone));
    if ((!has_ended && owner && owner->ids.front() == id) || !destination.files_in_use) return;
    std::vector<Entry> files = take_stock(destination, std::vector<std::string>()).occupants;
    for (const Entry& file : files) {
      if (is_marker(file.name) && own_.covers(file.name, file.size) &&
          read_if_present(base_ / file.name, kKiB) == token)
        store_.remove_files(base_.path, std::span(&file, 1));
    }
    const std::set<std::string> in_use = destination.files_in_use();
    const bool is_inherited = owner && std::ranges::count(owner->ids, id) > 0;
    const bool is_free = has_ended && read_flag(destination) == text;
    std::erase_if(files, [&](const Entry& file) {
      // A checkpoint that is being switched cannot be opened, so it does not tell which files it needs.
      const bool is_own = is_free ? is_in_place(file.name) || own_.covers(file.name, file.size)
                                  : !has_ended && is_inherited && is_in_place(file.name);
      return !is_own || in_use.contains(file.name) || refused_.contains(file.name);
    });
    store_.remove_files(base_.path, files);
    prune(base_, files);
    if (has_ended && !is_free) return;
    store_.remove((is_inherited ? folder() / kStagedFolder : folder()).path);
    if (made_the_folder_ && !text) store_.remove_empty(destination.place.path);
  }

  // Throws Error if the file system cannot rename files, so that this is found before any work is done.
  void require_file_renames() {
    const Location probe = folder() / "probe";
    write_file(probe / "a", {});
    const bool renames_folders =
        store_.rename(probe.path, (folder() / "renamed").path) != Renamed::kUnsupported;
    is_mounted_bucket_ = !renames_folders || store_.is_mounted_bucket(folder().path);
    const bool renames_files =
        renames_folders || store_.rename((probe / "a").path, (probe / "b").path) != Renamed::kUnsupported;
    for (const Location& made : {probe, folder() / "renamed"}) store_.remove(made.path);
    if (renames_files) return;
    throw advise(io_error("cannot write {}: its file system renames neither folders nor files",
                          destination.place.shown()),
                 "it is a bucket that is mounted.",
                 "give the bucket's own URL, gs://BUCKET/PATH or s3://BUCKET/PATH");
  }

  Location write_page(std::string_view prefix, const std::vector<Entry>& files) {
    Location page = folder() / fmt::format("{}{}-{}", prefix, flag_.token, pages_++);
    write_lists(page, {{"files", files}});
    sync_above(page);
    has_page_ = true;
    const std::scoped_lock lock(mutex_);
    own_.add(files);
    return page;
  }

  // Returns an Approval that lets a write replace a file only if an earlier owner wrote it. A guest or a
  // resumed attempt may also repeat its own save's writes.
  Approval approval_for(const std::string& name) {
    return [this, name](const std::optional<Entry>& found) {
      require_owner();
      const auto writers = std::span(flag_.ids).subspan(role == Role::kFresh ? 1 : 0);
      if (!found || Announced(destination, writers).covers(name, found->size)) return;
      const std::scoped_lock lock(mutex_);
      refused_.insert(name);
      throw appeared(destination, name);
    };
  }

  void write_held_files() {
    const auto files = mapped(held_, [](const auto& held) {
      return Entry{held.first, false, std::ssize(held.second)};
    });
    put_in_place(files, [&](const Entry& file) {
      const std::unique_ptr<OutputFile> output =
          store_.create_if((base_ / file.name).path, file.size, false, approval_for(file.name));
      output->write(0, held_.at(file.name));
      output->finish();
    });
  }

  void move_staged_files(const std::vector<Entry>& staged) {
    put_in_place(staged, [&](const Entry& file) {
      if (!store_.move_file(place_of(file.name).path, (base_ / file.name).path, approval_for(file.name)))
        throw taken_over(destination);
    });
  }

  // Commits into an empty place. Up to the last call, an interruption leaves only files that the next attempt
  // clears.
  void put_in_place(std::vector<Entry> files, const std::function<void(const Entry&)>& write) {
    for (Entry& file : files) file.tag = file.name == last_put.name ? std::to_string(last_put.crc) : "";
    const Location page = write_page(kNamesPage, files);
    in_commit_order(base_, files, last_put.name, write, [&] { require_owner(); });
    // Whoever takes over after this finds every file, so none is left for a loser to remove.
    require_owner();
    commit_as(Phase::kDone, page);
  }

  // Removes what the earlier owners have written since they were cleared.
  void remove_late_files() {
    Stock stock = take_stock(destination, std::vector(flag_.ids.begin() + 1, flag_.ids.end()));
    std::erase_if(stock.leftovers, [&](const Entry& file) { return own_.covers(file.name, file.size); });
    if (!stock.leftovers.empty() && read_flag(destination) == flag_.text())
      store_.remove_files(base_.path, stock.leftovers);
  }

  void switch_by(const FileLists& plan) {
    write_lists(folder() / kPlanFile, plan);
    sync_above(folder() / kPlanFile);
    commit_as(Phase::kSwitching, folder() / kPlanFile);
  }

  // Commits by advancing the flag to `phase`. `own_record` is a record that was written before the flag was
  // last seen to be this attempt's.
  void commit_as(Phase phase, const Location& own_record) {
    may_have_committed_ = true;
    if (!advance(phase)) {
      can_resume = false;
      throw taken_over(destination);
    }
    // Some servers let a conditional write that was held up bring back a flag which the winner has removed.
    // The records are gone then, as they also are if another process has finished this very commit.
    is_over = true;
    const bool has_records = own_record.is_file();
    if (has_records && phase == Phase::kDone && flag_.ids.size() > 1) remove_late_files();
    finish_commit(destination, flag_);
    if (!has_records && !last_put.name.empty() && !is_last_put_in_place()) throw taken_over(destination);
  }

  [[nodiscard]] bool is_last_put_in_place() const {
    const std::optional<std::string> content = read_if_present(base_ / last_put.name, kGiB);
    return content && crc32c(bytes_of(*content)) == last_put.crc;
  }

  const Location base_ = destination.base();
  Flag flag_;
  bool is_direct_ = false;
  bool made_the_folder_ = false;
  bool may_have_committed_ = false;  // the answer to a swap can be lost
  bool is_mounted_bucket_ = false;
  std::vector<Entry> doubtful_;  // leftovers that are removed only with the files around them
  std::atomic<int> pages_ = 0;
  std::atomic<bool> has_page_ = false;

  // These are guarded by mutex_.
  Announced own_;
  std::map<std::string, std::vector<std::byte>> held_;
  std::set<std::string> refused_;  // names that turned out to be somebody else's
};

}  // namespace

std::unique_ptr<Staging::Method> stage(const Destination& destination, Role role,
                                       const std::string& attempt_name) {
  auto attempt = std::make_unique<Attempt>(destination, role, attempt_name);
  if (role != Role::kGuest) attempt->prepare_output(attempt->begin(attempt_name));
  return attempt;
}

std::optional<Staging::Earlier> find_earlier(const Destination& destination) {
  const std::optional<Flag> flag = Flag::parse(read_flag(destination).value_or(""));
  if (!flag || flag->phase > Phase::kStaging ||
      (flag->phase == Phase::kWriting && !destination.replaced.empty()))
    return std::nullopt;
  const Location journal = records_folder(destination, flag->ids.front()) / kJournalFolder;
  if (!journal.is_folder()) return std::nullopt;
  return Staging::Earlier{journal, flag->text()};
}

void withdraw(const Destination& destination, const std::string& aside) {
  Attempt attempt(destination, Role::kFresh, {});
  attempt.withdraw(attempt.begin(), aside);
}

void clear_attempts(const Destination& destination) {
  const std::optional<std::string> text = settled_flag(destination);
  const bool is_unreadable = text && !text->empty() && !Flag::parse(*text);
  if (is_unreadable || !has_flag_or_records(destination) || find_earlier(destination)) return;
  Attempt sweeper(destination, Role::kFresh, {});
  sweeper.begin();
  sweeper.clean_up();
  destination.place.store->remove_empty(destination.place.path);
}

}  // namespace tensorferry::in_place
