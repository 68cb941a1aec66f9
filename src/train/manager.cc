// Saving and retention. The copy between the tiers is in copying.cc, and resuming in resume.cc.
#include "train/manager.h"

#include <sys/resource.h>

#include <algorithm>
#include <chrono>

#include "core/error.h"
#include "core/stop.h"
#include "core/text.h"
#include "destination/own_files.h"
#include "format/orbax/folders.h"
#include "format/orbax/reader.h"
#include "format/orbax/tree_metadata.h"
#include "maxtext/layers.h"
#include "train/confirm.h"

namespace tensorferry {
namespace {

constexpr int kBackgroundNiceness = 10;

// Lowers the priority in favour of the training loop. On Linux this affects one thread and those it starts.
void go_to_background() {
  ::setpriority(PRIO_PROCESS, 0, ::getpriority(PRIO_PROCESS, 0) + kBackgroundNiceness);
}

Tier open_run(const Location& folder, ProcessGroup& group) {
  std::optional<Tier> run;
  group.run_on_all([&] {
    if (folder.is_file()) throw invalid("{} is a file, not the folder of a run", folder.shown());
    if ((folder / orbax::kStepFile).is_file() || (folder / orbax::kTreeFile).is_file())
      throw invalid("{} is one checkpoint, not the folder of a run", folder.shown());
    run.emplace(folder.resolved());
    // MaxText's steps are a level down, and a job that missed them would start from scratch.
    if (const Location inner = folder / "checkpoints";
        !Tier(inner).steps().empty() && confirmed_steps(*run).empty())
      throw advise(invalid("{} has no steps, but {} has", folder.shown(), inner.shown()), {},
                   "name that folder");
  });
  return run.value();
}

// Returns nullopt for a step that is itself the tree, is damaged, or has several items to choose from.
std::optional<std::string> item_of(const Location& step) {
  return unless_damaged([&] {
    const std::optional<orbax::Found> found = orbax::find_item(step.snapshot(false), {});
    if (!found || found->item.path == step.path) throw invalid("{} has no item", step.shown());
    return std::optional(found->item.name());
  });
}

std::string item_of_newest(const Tier& tier) {
  for (int round = 1;; ++round) {
    const std::set<std::int64_t> steps = confirmed_steps(tier);
    auto step = steps.rbegin();
    for (; step != steps.rend(); ++step) {
      try {
        if (const std::optional<std::string> item = item_of(tier.place_of(*step))) return *item;
      } catch (const Error& error) {
        if (error.kind() == Error::Kind::kCancelled || tier.has(*step)) throw;
        break;
      }
      if (!tier.has(*step)) break;
    }
    if (step == steps.rend()) return "default";
    if (round == kMostRetirements) throw step_removed(*step, tier.folder());
  }
}

}  // namespace

Manager::Manager(const Location& folder, ManagerOptions options, std::shared_ptr<ProcessGroup> group,
                 std::shared_ptr<ProcessGroup> copy_group)
    : persistent_(open_run(folder, *group)),
      options_(std::move(options)),
      group_(std::move(group)),
      copy_group_(std::move(copy_group)) {
  const std::vector<std::string> items = group_->all_gather([&] {
    if (options_.interval < 1 || options_.local_interval < 1) throw invalid("a save interval is at least 1");
    if (options_.local_folder) local_.emplace(options_.local_folder->resolved(), persistent_, *group_);
    return options_.item.empty() && group_->rank() == 0 ? item_of_newest(persistent_) : options_.item;
  });
  options_.item = items.front();
  count_local_steps();
}

// The saving thread may still start a copy.
Manager::~Manager() {
  if (saving_.valid()) saving_.wait();
  if (copying_.valid()) copying_.wait();
}

bool Manager::should_save(std::int64_t step) const {
  return step != last_step_ &&
         (step % options_.interval == 0 || (local_ && step % options_.local_interval == 0));
}

bool Manager::is_over(const std::future<void>& work) {
  return work.valid() && work.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

bool Manager::is_busy() const {
  return (saving_.valid() && !is_over(saving_)) || (copying_.valid() && !is_over(copying_));
}

void Manager::wait_for_save() {
  if (!saving_.valid()) return;
  await(saving_);
  try {
    saving_.get();
  } catch (...) {
    if (!is_committed_) last_step_ = -1;
    throw;
  }
}

void Manager::drain() {
  wait_for_save();
  join_copying();
  raise_copy_failure();
}

void Manager::wait() {
  drain();
  copy_now();
}

void Manager::raise_failure() {
  // Processes would see a failure at different calls, so they raise it only in collective calls.
  if (group_->size() > 1) return;
  if (is_over(saving_)) wait_for_save();
  if (saving_.valid()) return;
  if (is_over(copying_)) join_copying();
  raise_copy_failure();
}

std::vector<std::string> Manager::take_notes() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(notes_, {});
}

// Clears the place of `step` in the persistent folder, or throws Error if an intact step is there.
void Manager::quarantine_existing(std::int64_t step) {
  if (!persistent_.has(step)) return persistent_.set_aside_if_unmarked(step);
  const Location place = persistent_.place_of(step);
  // The files are listed first, so that a step which another job saves meanwhile is never moved.
  const std::vector<Entry> files = persistent_.files_of(step);
  unmark_changed_steps();
  if (!damaged_steps().contains(step)) {
    const auto read = [&] { read_all(orbax::with_optimizer_item(open_step(place, options_.item))); };
    if (!confirmed_damage(read)) {
      throw advise(
          invalid("step {} exists in {}", step, persistent_.folder().shown()),
          "the run was started anew, or resumed from an older step, in a folder that has later ones.",
          "resume from the newest step, or use another folder");
    }
  }
  persistent_.set_aside(step, files);
}

// Returns the save's id, which sorts after those of earlier saves. Throws the error of a finished copy.
std::string Manager::agree_on_save(std::int64_t step) {
  const std::vector<std::string> offers = group_->all_gather([&] {
    if (step < 0) throw invalid("a step is not negative, and this is {}", step);
    if (local_) local_->claim();
    const std::chrono::nanoseconds now = std::chrono::system_clock::now().time_since_epoch();
    return fmt::format("{} {:020} {}", step, now.count(), is_over(copying_));
  });
  // A copy that has finished in one process is about to finish in the others.
  if (std::ranges::any_of(offers, [](const std::string& offer) { return offer.ends_with("true"); }))
    join_copying();
  if (local_) group_->run_on_all([&] { raise_copy_failure(); });
  const std::vector<std::string> first = split(offers.front(), ' ');
  for (std::size_t rank = 1; rank < offers.size(); ++rank) {
    if (const std::string other = split(offers[rank], ' ').front(); other != first.front())
      throw invalid("process 0 saves step {}, and process {} step {}", first.front(), rank, other);
  }
  return first.at(1);
}

bool Manager::save(std::int64_t step, Tree tree, const std::string& metadata,
                   const std::string& iterator_state, SaveMode mode) {
  wait_for_save();
  Snapshot snapshot{std::move(tree), {.item = options_.item}, {{kSaveId, agree_on_save(step)}}};
  snapshot.provenance.insert(model_record_.begin(), model_record_.end());
  snapshot.model_files = model_files_;
  std::vector<std::string> notes;
  catch_up(notes);
  if (const std::scoped_lock lock(mutex_); !notes.empty()) append(notes_, std::move(notes));
  const bool is_new = step != last_step_ || (mode.force && !persist_last_save());
  if (is_new) {
    // The new save takes the local place of an earlier one.
    if (pending_copies().contains(step)) join_copying();
    if (pending_copies().contains(step)) copy_now();
    const bool is_kept = mode.force || step % options_.interval == 0;
    StepContent& content = snapshot.placement.content;
    const std::vector<std::string> numbered = group_->all_gather([&] {
      content.metadata = orbax::with_layout(metadata, layout_of(snapshot.tree));
      if (is_kept && group_->rank() == 0) quarantine_existing(step);
      return fmt::format("{} {}", mode.data_index.value_or(group_->rank()), iterator_state);
    });
    content.iterator_states.resize(numbered.size());
    for (const std::string& each : numbered) {
      const std::size_t space = each.find(' ');
      content.iterator_states.at(parse_index(each.substr(0, space)).value()) = each.substr(space + 1);
    }
    if (std::ranges::all_of(content.iterator_states, &std::string::empty)) content.iterator_states.clear();
    if (std::ranges::any_of(content.iterator_states, &std::string::empty))
      throw invalid("only some of the processes passed an iterator");
    start_save(step, std::move(snapshot), is_kept, mode.waits);
  }
  if (mode.waits) wait();
  return is_new;
}

void Manager::start_save(std::int64_t step, Snapshot snapshot, bool is_kept, bool waits) {
  const std::string id = snapshot.provenance.at(kSaveId);
  const auto cancel = std::make_shared<std::atomic<bool>>(false);
  Resources resources = options_.resources;
  resources.cancel = cancel.get();
  std::shared_ptr<Save> save;
  if (local_) {
    snapshot.provenance[kRunFolder] = persistent_.folder().path;
    if (is_kept) {
      snapshot.provenance[kIsDue] = "true";
      snapshot.provenance[kRetention] =
          fmt::format("{} {}", options_.retention.newest, options_.retention.period);
    }
    snapshot.is_piece = group_->size() > 1;
    group_->run_on_all([&] {
      const Tier& own = local_.value().own();
      own.remove(step);
      own.set_aside_if_unmarked(step);
      save = std::make_shared<Save>(std::move(snapshot), destination_at(own.place_of(step)), options_.orbax,
                                    resources, alone_);
    });
  } else {
    const Location place = persistent_.place_of(step);
    snapshot.provenance[orbax::kStepName] = place.name();
    save = std::make_shared<Save>(std::move(snapshot), destination_at(place), options_.orbax, resources,
                                  *group_);
  }
  // A caller that waits cannot change its arrays, so none is copied.
  if (!waits) forward_stop(*cancel, [&] { save->detach(); });
  // A save that was stopped ends within this call too, and tells the other processes.
  const bool is_background = !waits && !*cancel;
  saving_ = std::async(is_background ? std::launch::async : std::launch::deferred,
                       [this, step, id, is_kept, is_background, cancel, save = std::move(save)]() mutable {
                         if (is_background) go_to_background();
                         finish_save(step, id, is_kept, std::move(save));
                       });
  last_step_ = step;
  last_id_ = id;
  if (!is_background) forward_stop(*cancel, [&] { wait_for_save(); });
}

void Manager::finish_save(std::int64_t step, const std::string& id, bool is_kept,
                          std::shared_ptr<Save> save) {
  is_committed_ = false;
  const auto finish = [&] { std::exchange(save, nullptr)->finish(); };
  local_ ? group_->run_on_all(finish) : finish();
  is_committed_ = true;
  unmark(step);
  if (!local_) return retire(step, *group_);
  if (is_kept) {
    add_pending_copy(step, {id});
    join_copying();
    start_copying();
  }
  group_->run_on_all([&] { retire_local(step); });
  count_local_steps();
}

void Manager::retire(std::int64_t durable, ProcessGroup& group) {
  group.run_on_all([&] {
    if (group.rank() != 0) return;
    unmark_changed_steps();
    persistent_.retire(durable, options_.retention, damaged_steps());
  });
}

// Every step with a pending copy stays, and the newest of them counts towards the retention limit.
void Manager::retire_local(std::int64_t durable) {
  std::set<std::int64_t> spared = damaged_steps();
  std::optional<std::int64_t> newest_due;
  for (const auto& [step, due] : pending_copies()) {
    if (newest_due) spared.insert(*newest_due);
    newest_due = step;
  }
  local_.value().own().retire(durable, options_.local_retention, spared, newest_due);
}

}  // namespace tensorferry
