// Copies a run's pending steps from the local folders to the persistent one.
#include <algorithm>

#include "core/error.h"
#include "core/stop.h"
#include "core/text.h"
#include "destination/own_files.h"
#include "format/orbax/steps.h"
#include "train/confirm.h"
#include "train/manager.h"
#include "train/messages.h"
#include "weights/record.h"

namespace tensorferry {
namespace {

// Returns whether `retention` would keep `step` in a folder that has the steps `stored`.
bool would_keep(const Retention& retention, std::int64_t step, const std::set<std::int64_t>& stored) {
  return retention.newest == 0 || (retention.period > 0 && step % retention.period == 0) ||
         std::distance(stored.upper_bound(step), stored.end()) < retention.newest;
}

// Returns the retention of the job that saved `piece`. If none is recorded, the result keeps all steps.
Retention retention_of(const Checkpoint& piece) {
  const auto found = piece.provenance.find(kRetention);
  if (found == piece.provenance.end()) return {};
  const std::vector<std::string> words = split(found->second, ' ');
  return {parse_index(words.front()).value_or(0), parse_index(words.back()).value_or(0)};
}

Error saved_by_another(std::int64_t step, const Location& run) {
  return advise(invalid("step {} exists in {}, and is not the save that this job has", step, run.shown()),
                "another job saves into the same folder.", "give each job a folder of its own");
}

}  // namespace

std::map<std::int64_t, Manager::PendingCopy> Manager::pending_copies() {
  const std::scoped_lock lock(mutex_);
  return pending_;
}

void Manager::add_pending_copy(std::int64_t step, PendingCopy due) {
  const std::scoped_lock lock(mutex_);
  pending_[step] = std::move(due);
}

// Takes over the pending copies of an earlier job that died. It does so once, before any save.
void Manager::catch_up(std::vector<std::string>& notes) {
  if (!local_ || has_caught_up_) return;
  const LocalTier& local = *local_;
  std::set<std::int64_t> stored;
  const Tally missing = tally([&] {
    stored = listed_steps();
    std::set<std::int64_t> steps = local.steps();
    for (const std::int64_t step : stored) steps.erase(step);
    for (const std::int64_t step : damaged_steps()) {
      steps.erase(step);
      stored.erase(step);
    }
    return steps;
  });
  for (const auto& held : missing) {
    const std::int64_t step = held.first;
    // Each process sends the id of its piece, with a plus if its copy is pending. The newest attempt wins.
    const auto offer = [&] {
      const std::optional<Checkpoint> piece = local.open(step, notes);
      if (!piece || !local.is_of_run(*piece)) return std::string();
      const bool is_due = piece->provenance.contains(kIsDue) &&
                          would_keep(options_.retention, step, stored) &&
                          would_keep(retention_of(*piece), step, stored);
      return save_id_of(*piece) + (is_due ? "+" : "");
    };
    std::string newest = newest_save(offer);
    if (!newest.ends_with('+')) continue;
    newest.pop_back();
    add_pending_copy(step, {.id = newest, .is_own = false, .is_promised = false});
    notes.push_back(fmt::format("step {} had not reached {}, and is copied there now", step,
                                persistent_.folder().shown()));
  }
  has_caught_up_ = true;
  start_copying();
}

// Ensures that the last save is in the persistent folder. Returns false if it is in neither tier.
bool Manager::persist_last_save() {
  drain();
  const Occupant occupant = occupant_of(last_step_, last_id_, *group_);
  if (occupant == Occupant::kOtherSave) throw saved_by_another(last_step_, persistent_.folder());
  if (occupant == Occupant::kThisSave) return true;
  if (!local_) return false;
  const PendingCopy due{.id = last_id_, .is_own = false};
  if (group_->count([&] { return piece_of(last_step_, due).has_value(); }) == 0) return false;
  add_pending_copy(last_step_, due);
  copy_now();
  return true;
}

// Call this only while no copy is running.
void Manager::start_copying() {
  std::map<std::int64_t, PendingCopy> steps = pending_copies();
  if (steps.empty()) return;
  copying_ = std::async(std::launch::async, [this, steps = std::move(steps)] { copy_steps(steps); });
}

void Manager::join_copying() {
  if (!copying_.valid()) return;
  await(copying_);
  try {
    copying_.get();
  } catch (...) {
    if (!copy_failure_) copy_failure_ = std::current_exception();
  }
}

void Manager::raise_copy_failure() {
  if (copy_failure_) std::rethrow_exception(std::exchange(copy_failure_, nullptr));
}

void Manager::copy_now() {
  start_copying();
  finish_writing();
}

// A step stays pending until it is copied or never can be. Throws the first error.
void Manager::copy_steps(const std::map<std::int64_t, PendingCopy>& steps) {
  std::exception_ptr failure;
  for (const auto& [step, due] : steps) {
    try {
      const std::optional<Error> loss = copy_step(step, due);
      {
        const std::scoped_lock lock(mutex_);
        if (!loss) listed_.insert(step);
        pending_.erase(step);
        if (loss && (failure || !due.is_promised))
          notes_.push_back(fmt::format("step {} cannot be copied: {}", step, first_line(*loss)));
      }
      if (!loss) retire(step, *copy_group_);
      if (loss && due.is_promised) throw about(fmt::format("step {} cannot be copied", step), *loss);
    } catch (const std::exception& error) {
      if (!failure) failure = std::current_exception();
      set_listing(Listing::kInDoubt);
      // The later steps would wait for the same store.
      if (as_error(error).kind() == Error::Kind::kIo) break;
    }
  }
  if (failure) std::rethrow_exception(failure);
}

// Returns why the step can never be copied, if so. Throws if another try may work.
std::optional<Error> Manager::copy_step(std::int64_t step, const PendingCopy& due) {
  ProcessGroup& group = *copy_group_;
  Occupant occupant = occupant_of(step, due.id, group);
  if (occupant == Occupant::kNone) {
    try {
      std::optional<Checkpoint> piece;
      bool is_dropped = false;
      const auto copy = [&] {
        const auto open = [&] {
          return (piece = is_dropped ? std::nullopt : piece_of(step, due)).has_value();
        };
        if (group.count(open) == 0) throw damaged("its local copy was removed, replaced or damaged");
        copy_to_persistent(step, due, piece);
      };
      std::optional<Error> damage = confirmed_damage(copy);
      // Another replica may have the chunks of a damaged piece.
      const auto drops_damaged_piece = [&] {
        return piece && damage_in_piece(*piece) && (is_dropped = true);
      };
      while (damage && group.size() > 1 && group.count(drops_damaged_piece) > 0)
        damage = confirmed_damage(copy);
      return damage;
    } catch (const std::exception& error) {
      if (as_error(error).kind() != Error::Kind::kInvalid) throw;
      // Another job may have taken the place meanwhile, even with a copy of the same save.
      occupant = occupant_of(step, due.id, group);
      if (occupant == Occupant::kNone) throw;
    }
  }
  if (occupant == Occupant::kThisSave) return std::nullopt;
  return saved_by_another(step, persistent_.folder());
}

// Returns this process's piece of the save `due.id`.
std::optional<Checkpoint> Manager::piece_of(std::int64_t step, const PendingCopy& due) const {
  const LocalTier& local = local_.value();
  std::vector<std::string> damage;
  std::optional<Checkpoint> piece;
  if (!due.is_own) {
    piece = local.open(step, damage);
  } else if (local.own().has(step)) {
    piece = open_step(local.own().place_of(step), options_.item);
  }
  return piece && save_id_of(*piece) == due.id ? piece : std::nullopt;
}

Manager::Occupant Manager::occupant_of(std::int64_t step, const std::string& id, ProcessGroup& group) const {
  const auto look = [&] {
    const std::optional<std::string> found =
        persistent_.has(step) ? id_in(persistent_.place_of(step)) : std::nullopt;
    if (!found) return Occupant::kNone;
    return found == id ? Occupant::kThisSave : Occupant::kOtherSave;
  };
  return static_cast<Occupant>(
      group.broadcast([&] { return std::string(1, static_cast<char>(look())); }).front());
}

// Returns what this process adds to a checkpoint that is made of the processes' pieces.
Snapshot Manager::snapshot_of(const std::optional<Checkpoint>& piece, ProcessGroup& group) const {
  Snapshot snapshot{.placement = {.item = options_.item}};
  group.run_on_all([&] {
    if (!piece) return;
    snapshot.tree = piece->tree;
    snapshot.placement.content = piece->step_content;
    snapshot.placement.iterators = {piece->step_content.iterators.count, orbax::read_iterators(*piece)};
    snapshot.provenance = piece->provenance;
    if (ConversionRecord::read(piece->provenance).run_flags.empty()) return;
    const auto files = std::make_shared<FileContents>();
    for (const auto& [name, file] : piece->files) files->emplace(name, file.read(kGiB));
    snapshot.model_files = files;
  });
  return snapshot;
}

std::optional<Error> Manager::damage_in_piece(Checkpoint piece) const {
  piece.is_local = true;
  return confirmed_damage([&] {
    std::ignore = orbax::read_iterators(piece);
    read_share(piece, group_->rank(), group_->size());
  });
}

void Manager::write_pieces(Snapshot snapshot, orbax::ChunkOwnership ownership, Save::Place place,
                           ProcessGroup& group) const {
  std::atomic<bool> cancel = false;
  Resources resources = options_.resources;
  resources.cancel = &cancel;
  forward_stop(cancel, [&] {
    Save(std::move(snapshot), std::move(ownership), std::move(place), options_.orbax, resources, group)
        .finish();
  });
}

// Writes the processes' pieces into the persistent folder as one step.
void Manager::copy_to_persistent(std::int64_t step, const PendingCopy& due,
                                 const std::optional<Checkpoint>& piece) {
  ProcessGroup& group = *copy_group_;
  Snapshot snapshot = snapshot_of(piece, group);
  for (const char* local_only : {kRunFolder, kIsDue, kRetention}) snapshot.provenance.erase(local_only);
  snapshot.names_step = true;
  snapshot.own_iterator = due.process_index;
  orbax::ChunkOwnership ownership =
      owners_of_pieces(snapshot.tree, piece ? save_id_of(*piece) : "", std::nullopt, group);
  write_pieces(std::move(snapshot), std::move(ownership), persistent_place(step), group);
}

}  // namespace tensorferry
