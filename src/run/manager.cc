// Saving and retention. Resuming is in resume.cc.
#include "run/manager.h"

#include <sys/resource.h>

#include <algorithm>
#include <chrono>

#include "core/error.h"
#include "core/text.h"
#include "engine/fill.h"
#include "format/orbax/folders.h"
#include "format/orbax/optimizer_item.h"
#include "format/orbax/tree_metadata.h"
#include "ops/translate/translate.h"

namespace tensorferry {
namespace {

constexpr int kBackgroundNiceness = 10;

// Lets the training loop have the processors first. On Linux this holds for one thread and those it starts.
void go_to_background() {
  ::setpriority(PRIO_PROCESS, 0, ::getpriority(PRIO_PROCESS, 0) + kBackgroundNiceness);
}

Tier open_run(const Location& folder, Peers& peers) {
  std::optional<Tier> run;
  peers.together([&] {
    if (folder.is_file()) throw invalid("{} is a file, not the folder of a run", folder.shown());
    if ((folder / orbax::kStepFile).is_file() || (folder / orbax::kTreeFile).is_file())
      throw invalid("{} is one checkpoint, not the folder of a run", folder.shown());
    run.emplace(folder.resolved());
    // MaxText's steps are a level down, and a job that missed them would start from scratch.
    if (const Location inner = folder / "checkpoints"; !Tier(inner).steps().empty() && run->steps().empty())
      throw advise(invalid("{} has no steps, but {} has", folder.shown(), inner.shown()), {},
                   "name that folder");
  });
  return run.value();
}

std::string item_of_newest(const Tier& tier) {
  const std::map<std::int64_t, Location> steps = tier.steps();
  for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
    try {
      const std::optional<orbax::Found> found = orbax::find_item(step->second.snapshot(false), {});
      if (found && found->item.path != step->second.path) return found->item.name();
    } catch (const Error&) {
      // A damaged step is reported when it is restored.
    }
  }
  return "default";
}

bool is_over(const std::future<void>& work) {
  return work.valid() && work.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

void collect(std::future<void>& work) {
  if (work.valid()) work.get();
}

}  // namespace

Manager::Manager(const Location& folder, ManagerOptions options, std::shared_ptr<Peers> peers,
                 std::shared_ptr<Peers> copy_peers)
    : persistent_(open_run(folder, *peers)),
      options_(std::move(options)),
      peers_(std::move(peers)),
      copy_peers_(std::move(copy_peers)) {
  peers_->together([&] {
    if (options_.interval < 1 || options_.local_interval < 1) throw invalid("a save interval is at least 1");
    if (options_.local_folder) {
      const Location local = options_.local_folder->resolved();
      if (local.path == persistent_.folder().path)
        throw invalid("the local and the persistent folder are both {}", local.shown());
      local_.emplace(local, *peers_);
    }
    if (options_.item.empty()) options_.item = item_of_newest(persistent_);
    if (!stays_inside(options_.item) || options_.item.find('/') != std::string::npos ||
        options_.item == "iter") {
      throw invalid("'{}' cannot be the name of an item", printable(options_.item));
    }
  });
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

void Manager::wait() {
  settle();
  collect(copying_);
}

void Manager::settle() {
  if (!saving_.valid()) return;
  const std::int64_t step = std::exchange(last_step_, -1);
  saving_.get();
  last_step_ = step;
}

void Manager::raise_failure() {
  // Processes would see a failure at different calls, so they hear of it only where they meet.
  if (peers_->size() > 1) return;
  if (is_over(saving_)) settle();
  if (!saving_.valid() && is_over(copying_)) copying_.get();
}

std::set<std::int64_t> Manager::damaged_steps() {
  const std::scoped_lock lock(mutex_);
  return damaged_;
}

void Manager::make_way(std::int64_t step) {
  if (!persistent_.has(step)) return persistent_.set_aside_if_unmarked(step);
  const Location place = persistent_.place_of(step);
  try {
    if (!damaged_steps().contains(step)) {
      read_through(orbax::with_optimizer_item(open_step(place, options_.item)).tree, options_.resources);
      throw advise(
          invalid("step {} exists in {}", step, persistent_.folder().shown()),
          "the run was started anew, or resumed from an older step, in a folder that has later ones.",
          "resume from the newest step, or use another folder");
    }
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::kDamaged) throw;
  }
  persistent_.set_aside(step);
}

// Returns the save's id, which sorts after those of earlier saves.
std::string Manager::agree_on_save(std::int64_t step) {
  const std::vector<std::string> offers = peers_->gather([&] {
    if (step < 0) throw invalid("a step is not negative, and this is {}", step);
    const std::chrono::nanoseconds now = std::chrono::system_clock::now().time_since_epoch();
    return fmt::format("{} {:020}", step, now.count());
  });
  const std::vector<std::string> first = split(offers.front(), ' ');
  for (std::size_t rank = 1; rank < offers.size(); ++rank) {
    if (const std::string other = split(offers[rank], ' ').front(); other != first.front())
      throw invalid("process 0 saves step {}, and process {} step {}", first.front(), rank, other);
  }
  return first.back();
}

bool Manager::save(std::int64_t step, Tree tree, const std::string& metadata,
                   const std::string& iterator_state, SaveMode mode) {
  settle();
  Snapshot snapshot{std::move(tree), {.item = options_.item}, {{kSaveId, agree_on_save(step)}}};
  const bool is_new = step != last_step_;
  if (is_new) {
    const bool is_kept = mode.force || step % options_.interval == 0;
    StepContent& content = snapshot.placement.content;
    content.iterator_states = peers_->gather([&] {
      if (is_over(copying_)) copying_.get();
      content.metadata = orbax::with_layout(metadata, layout_of(snapshot.tree));
      if (is_kept && peers_->rank() == 0) make_way(step);
      return iterator_state;
    });
    if (std::ranges::all_of(content.iterator_states, &std::string::empty)) content.iterator_states.clear();
    if (std::ranges::any_of(content.iterator_states, &std::string::empty))
      throw invalid("only some of the processes passed an iterator");
    start_save(step, std::move(snapshot), is_kept, mode.waits);
  } else if (mode.force && local_) {
    persist(step);  // It may be only local so far.
  }
  if (mode.waits) wait();
  return is_new;
}

void Manager::start_save(std::int64_t step, Snapshot snapshot, bool is_kept, bool waits) {
  std::shared_ptr<Save> save;
  if (local_) {
    snapshot.provenance[kRunFolder] = persistent_.folder().path;
    if (is_kept) snapshot.provenance[kIsDue] = "true";
    snapshot.is_piece = peers_->size() > 1;
    peers_->together([&] {
      save = std::make_shared<Save>(std::move(snapshot), local_->own().place_of(step), options_.orbax,
                                    options_.resources, alone_);
    });
  } else {
    save = std::make_shared<Save>(std::move(snapshot), persistent_.place_of(step), options_.orbax,
                                  options_.resources, *peers_);
  }
  // The arrays of a caller who waits cannot change, so none is copied.
  if (!waits) save->detach();
  last_step_ = step;
  saving_ = std::async(std::launch::async, [this, step, is_kept, waits, save = std::move(save)]() mutable {
    if (!waits) go_to_background();
    finish_save(step, is_kept, std::move(save));
  });
}

void Manager::finish_save(std::int64_t step, bool is_kept, std::shared_ptr<Save> save) {
  const auto finish = [&] { std::exchange(save, nullptr)->finish(); };
  local_ ? peers_->together(finish) : finish();
  {
    const std::scoped_lock lock(mutex_);
    damaged_.erase(step);
  }
  if (!local_) return retire(step, *peers_);
  if (is_kept) {
    collect(copying_);
    copying_step_ = step;
    copying_ = std::async(std::launch::async, [this, step] { copy_out(step); });
  }

  std::optional<std::int64_t> in_use;
  if (copying_.valid() && !is_over(copying_)) in_use = copying_step_;
  peers_->together([&] { local_->own().retire(step, options_.local_retention, damaged_steps(), in_use); });
  count_local_steps();
}

void Manager::persist(std::int64_t step) {
  collect(copying_);
  if (peers_->gather([&] { return persistent_.has(step) ? "1" : ""; }).front().empty()) copy_out(step);
}

void Manager::copy_out(std::int64_t step) {
  std::optional<Checkpoint> piece;
  copy_peers_->together([&] { piece = open_step(local_->own().place_of(step), options_.item); });
  complete(step, piece, *copy_peers_);
  retire(step, *copy_peers_);
}

void Manager::complete(std::int64_t step, const std::optional<Checkpoint>& piece, Peers& peers) {
  Snapshot snapshot;
  if (piece) snapshot = {piece->tree, {.item = options_.item, .content = piece->beside}, piece->provenance};
  for (const char* local_only : {kRunFolder, kIsDue}) snapshot.provenance.erase(local_only);
  peers.together([&] {
    if (peers.rank() == 0) persistent_.set_aside_if_unmarked(step);
  });
  Save(std::move(snapshot), persistent_.place_of(step), options_.orbax, options_.resources, peers).finish();
}

void Manager::retire(std::int64_t durable, Peers& peers) {
  peers.together([&] {
    if (peers.rank() == 0) persistent_.retire(durable, options_.retention, damaged_steps());
  });
}

}  // namespace tensorferry
