// Opening a run, and saving.
#include "train/manager.h"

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
#include "store/machine.h"
#include "train/confirm.h"
#include "train/messages.h"

namespace tensorferry {
namespace {

// The step, whether a copy has ended, the iterators that the process has, and ShardOwners::offer().
using SaveOffer = std::tuple<std::int64_t, bool, std::map<std::size_t, std::string>, Binary>;

Tier checked_run(const Location& folder) {
  if (folder.is_file()) throw invalid("{} is a file, not the folder of a run", folder.shown());
  if ((folder / orbax::kStepFile).is_file() || (folder / orbax::kTreeFile).is_file())
    throw invalid("{} is one checkpoint, not the folder of a run", folder.shown());
  Tier run(folder.resolved());
  // MaxText's steps are a level down, and a job that missed them would start from scratch.
  if (const Location inner = folder / "checkpoints";
      !Tier(inner).steps().empty() && confirmed_steps(run).empty())
    throw advise(invalid("{} has no steps, but {} has", folder.shown(), inner.shown()), {},
                 "name that folder");
  return run;
}

// Returns nullopt for a step that is itself the tree, is damaged, or has several items to choose from.
std::optional<std::string> item_of(const Location& step) {
  return unless_damaged([&] {
    const std::optional<orbax::Found> found = orbax::find_item(step.snapshot(false), {});
    if (!found || found->item.path == step.path) throw invalid("{} has no item", step.shown());
    return std::optional(found->item.name());
  });
}

std::string item_of_newest(const Tier& tier, std::set<std::int64_t> steps) {
  for (int round = 1;; ++round, steps = confirmed_steps(tier)) {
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

struct Manager::Opening {
  Tier run;
  std::set<std::int64_t> steps;
  std::string item;
  bool is_slow;
  int processes_on_host;
};

Manager::Opening Manager::open_run(const Location& folder, const ManagerOptions& options,
                                   ProcessGroup& group) {
  using Findings = std::tuple<Binary, std::set<std::int64_t>, std::string, bool, int>;
  Location resolved;
  const auto check = [&] {
    if (options.interval < 1 || options.local_interval < 1) throw invalid("a save interval is at least 1");
    resolved = folder.resolved();
    return host_id();
  };
  const auto look = [&](const std::vector<std::string>& hosts) {
    const Tier run = checked_run(folder);
    const std::set<std::int64_t> steps = confirmed_steps(run);
    const bool is_slow =
        folder.store->traits().is_remote || folder.store->is_mounted_bucket(resolved.nearest_existing().path);
    const std::string item = options.item.empty() ? item_of_newest(run, steps) : options.item;
    return ProcessGroup::Verdict{
        pack(Findings({run.naming()}, steps, item, is_slow, most_on_one_host(hosts)))};
  };
  const auto [naming, steps, item, is_slow, on_host] = unpack<Findings>(group.decide(check, look).common);
  return {Tier(resolved, naming.bytes), steps, item, is_slow, on_host};
}

Manager::Manager(const Location& folder, ManagerOptions options, const std::shared_ptr<ProcessGroup>& group,
                 std::shared_ptr<ProcessGroup> copy_group)
    : Manager(open_run(folder, options, *group), options, group, std::move(copy_group)) {}

Manager::Manager(const Opening& opening, ManagerOptions& options, std::shared_ptr<ProcessGroup> group,
                 std::shared_ptr<ProcessGroup> copy_group)
    : persistent_(opening.run),
      options_(std::move(options)),
      group_(std::move(group)),
      copy_group_(std::move(copy_group)),
      has_slow_store_(opening.is_slow),
      processes_on_host_(opening.processes_on_host),
      process_index_(group_->rank()),
      listed_(opening.steps) {
  options_.item = opening.item;
  group_->run_on_all([&] {
    if (options_.local_folder) local_.emplace(options_.local_folder->resolved(), persistent_, *group_);
  });
  count_local_steps();
}

// The saving thread may still start a copy, and either may start to retire steps.
Manager::~Manager() {
  if (saving_.valid()) saving_.wait();
  if (copying_.valid()) copying_.wait();
  if (retiring_.valid()) retiring_.wait();
}

bool Manager::is_due(std::int64_t step) const {
  return step % options_.interval == 0 || (local_ && step % options_.local_interval == 0);
}

bool Manager::is_over(const std::future<void>& work) {
  return work.valid() && work.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

bool Manager::is_busy() {
  if ((saving_.valid() && !is_over(saving_)) || (copying_.valid() && !is_over(copying_))) return true;
  const std::scoped_lock lock(mutex_);
  return retiring_.valid() && retiring_.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
}

void Manager::wait_for_save() {
  if (!saving_.valid()) return;
  await(saving_);
  try {
    saving_.get();
  } catch (...) {
    if (!is_committed_) last_step_ = -1;
    if (!local_) set_listing(Listing::kInDoubt);
    throw;
  }
}

void Manager::finish_writing() {
  wait_for_save();
  join_copying();
  raise_copy_failure();
}

void Manager::drain() {
  finish_writing();
  join_retiring();
}

void Manager::wait() {
  finish_writing();
  copy_now();
  join_retiring();
}

void Manager::raise_failure() {
  // Processes would see a failure at different calls, so they raise it only in collective calls.
  if (group_->size() > 1) return;
  if (is_over(saving_)) wait_for_save();
  if (saving_.valid()) return;
  if (is_over(copying_)) join_copying();
  raise_copy_failure();
  raise_retiring_failure();
}

std::vector<std::string> Manager::take_notes() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(notes_, {});
}

// Clears the place of `step` in the persistent folder, or throws Error if an intact step is there.
void Manager::quarantine_existing(std::int64_t step) {
  await_retiring(step);
  if (!persistent_.has(step)) return persistent_.set_aside_if_unmarked(step);
  const Location place = persistent_.place_of(step);
  // The files are listed first, so that a step which another job saves meanwhile is never moved.
  const std::vector<Entry> files = persistent_.files_of(step);
  unmark_changed_steps();
  if (!damaged_steps().contains(step)) {
    const auto read = [&] { read_share(open_persistent(place), 0, 1); };
    if (!confirmed_damage(read)) {
      throw advise(
          invalid("step {} exists in {}", step, persistent_.folder().shown()),
          "the run was started anew, or resumed from an older step, in a folder that has later ones.",
          "resume from the newest step, or use another folder");
    }
  }
  persistent_.set_aside(step, files);
}

Save::Place Manager::persistent_place(std::int64_t step) {
  return [this, step](const std::optional<std::string>& name) {
    if (name) return destination_at(persistent_.folder() / *name);
    // A disk may have no room for the new step until the old one is gone.
    if (!has_slow_store_) await_retiring();
    quarantine_existing(step);
    return destination_at(persistent_.place_of(step));
  };
}

// Throws the error of a copy or a removal that has ended.
Manager::Agreement Manager::agree_on_save(std::int64_t step, bool is_kept, const std::string& metadata,
                                          Snapshot& snapshot) {
  using Iterators = std::map<std::size_t, std::string>;
  orbax::IteratorFiles& iterators = snapshot.placement.iterators;
  ShardOwners owners(snapshot.tree, *group_, process_index_, local_.has_value());
  const auto offer = [&] {
    if (step < 0) throw invalid("a step is not negative, and this is {}", step);
    raise_retiring_failure();
    if (local_) local_->claim();
    snapshot.placement.content.metadata = orbax::with_layout(metadata, layout_of(snapshot.tree));
    // Only the keepers of local pieces need the states this early.
    Iterators own = iterators.states;
    if (!local_ && !own.empty()) own.begin()->second.clear();
    return pack(SaveOffer(step, is_over(copying_) || copy_failure_, own, {owners.offer(options_.resources)}));
  };
  const auto judge = [&](std::vector<std::string>& offers) {
    bool has_copy_ended = false;
    Iterators all;
    for (std::size_t rank = 0; rank < offers.size(); ++rank) {
      auto [its_step, has_ended, its_iterators, shards] = unpack<SaveOffer>(offers[rank]);
      if (its_step != step)
        throw invalid("process 0 saves step {}, and process {} step {}", step, rank, its_step);
      has_copy_ended |= has_ended;
      all.merge(its_iterators);
      offers[rank] = std::move(shards.bytes);
    }
    if (!all.empty() && (all.size() != offers.size() || all.rbegin()->first >= offers.size()))
      throw invalid("only some of the processes passed an iterator");
    const std::chrono::nanoseconds now = std::chrono::system_clock::now().time_since_epoch();
    ProcessGroup::Verdict verdict{
        pack(std::tuple(fmt::format("{:020}", now.count()), has_copy_ended, Binary{owners.settle(offers)}))};
    require_storable(snapshot.tree, options_.item, options_.orbax);
    // A step that exists is refused before the loop goes on, as far as that is known without asking a bucket.
    if (is_kept && step != last_step_ && (!has_slow_store_ || listed_steps().contains(step)))
      quarantine_existing(step);
    const std::string for_keepers = pack(all);
    for (int keeper = 0; local_ && !all.empty() && keeper < kIteratorKeepers; ++keeper)
      verdict.own[keeper * group_->size() / kIteratorKeepers] = for_keepers;
    return verdict;
  };
  const ProcessGroup::Reply reply = group_->decide(offer, judge);
  const auto [id, has_copy_ended, writers] = unpack<std::tuple<std::string, bool, Binary>>(reply.common);
  if (!reply.own.empty()) iterators.states = unpack<Iterators>(reply.own);
  // A copy that has ended in one process is about to end in the others.
  if (has_copy_ended) {
    join_copying();
    group_->run_on_all([&] { raise_copy_failure(); });
  }
  return {id, owners.accept(writers.bytes)};
}

bool Manager::save(std::int64_t step, Tree tree, const std::string& metadata,
                   const std::string& iterator_state, SaveMode mode) {
  wait_for_save();
  remember_steps();
  process_index_ = mode.process_index.value_or(group_->rank());
  Snapshot snapshot{std::move(tree), {.item = options_.item}, model_record_, model_files_};
  if (!iterator_state.empty()) {
    snapshot.own_iterator = process_index_;
    snapshot.placement.iterators = {static_cast<std::size_t>(group_->size()),
                                    {{process_index_, iterator_state}}};
  }
  const bool is_kept = mode.force || step % options_.interval == 0;
  Agreement agreement = agree_on_save(step, is_kept, metadata, snapshot);
  std::vector<std::string> notes;
  catch_up(notes);
  if (const std::scoped_lock lock(mutex_); !notes.empty()) append(notes_, std::move(notes));
  const bool is_new = step != last_step_ || (mode.force && !persist_last_save());
  if (is_new) {
    // The new save takes the local place of an earlier one.
    if (pending_copies().contains(step)) join_copying();
    if (pending_copies().contains(step)) copy_now();
    // That copy may have put the step into the persistent folder.
    if (local_ && is_kept) {
      group_->run_on_all([&] {
        if (group_->rank() == 0 && listed_steps().contains(step)) quarantine_existing(step);
      });
    }
    start_save(step, std::move(snapshot), std::move(agreement), is_kept, mode.waits);
  }
  if (!mode.waits) return is_new;
  finish_writing();
  copy_now();
  if (!has_slow_store_) join_retiring();
  return is_new;
}

void Manager::start_save(std::int64_t step, Snapshot snapshot, Agreement agreement, bool is_kept,
                         bool waits) {
  const std::string id = snapshot.provenance[kSaveId] = agreement.id;
  const auto cancel = std::make_shared<std::atomic<bool>>(false);
  Resources resources = options_.resources;
  resources.cancel = cancel.get();
  Save::Place place = persistent_place(step);
  snapshot.names_step = !local_;
  if (local_) {
    snapshot.provenance[kRunFolder] = persistent_.folder().path;
    if (is_kept) {
      snapshot.provenance[kIsDue] = "true";
      snapshot.provenance[kRetention] =
          fmt::format("{} {}", options_.retention.newest, options_.retention.period);
    }
    snapshot.is_piece = group_->size() > 1;
    place = [step, &own = local_->own()](const std::optional<std::string>& /*name*/) {
      own.remove(step);
      own.set_aside_if_unmarked(step);
      return destination_at(own.place_of(step));
    };
  }
  restored_.reset();
  auto save = std::make_shared<Save>(std::move(snapshot), std::move(agreement.ownership), std::move(place),
                                     options_.orbax, resources, local_ ? alone_ : *group_, options_.engine);
  // A caller that waits cannot change its arrays, so none is staged.
  if (!waits) forward_stop(*cancel, [&] { detach(*save); });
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

void Manager::detach(Save& save) {
  const std::optional<std::string> blocking = save.stage({options_.staging_bytes, processes_on_host_});
  save.release();
  if (!blocking || std::exchange(has_said_blocking_, true)) return;
  const std::scoped_lock lock(mutex_);
  notes_.push_back(*blocking);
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
    add_pending_copy(step, {.id = id, .process_index = process_index_});
    join_copying();
    start_copying();
  }
  local_holders_ = tally([&] {
    retire_local(step);
    return local_->steps();
  });
}

}  // namespace tensorferry
