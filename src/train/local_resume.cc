// Resumes from the local folders of a job. What a process lacks comes from the step in the persistent folder
// or, if only the local folders have the step, from the other processes by way of that folder.
#include <algorithm>
#include <chrono>

#include "core/error.h"
#include "destination/own_files.h"
#include "train/confirm.h"
#include "train/manager.h"
#include "train/messages.h"

namespace tensorferry {
namespace {

// The first relay gives a process that has no piece the tree, and the second the chunks that it then asks
// for. A reader that did not name all of those in advance gets everything in the third.
constexpr int kRelays = 3;

}  // namespace

// Returns the greatest of the processes' ids, which sort by time.
std::string Manager::newest_save(const std::function<std::string()>& own_id) const {
  const auto newest = [](const std::vector<std::string>& ids) {
    return ProcessGroup::Verdict{std::ranges::max(ids)};
  };
  return group_->decide(own_id, newest).common;
}

std::optional<std::string> Manager::id_in(const Location& place) const {
  std::string id;
  if (confirmed_damage([&] { id = save_id_of(open_step(place, options_.item)); })) return std::nullopt;
  return id;
}

// A local folder outlives jobs, so it may hold another run, or an abandoned attempt at a step of this one.
std::optional<Checkpoint> Manager::own_piece(std::int64_t step, const std::optional<std::string>& kept,
                                             std::vector<std::string>& notes) const {
  const LocalTier& local = local_.value();
  std::optional<Checkpoint> piece = local.open(step, notes);
  if (!piece) return piece;
  if (kept) return kept == save_id_of(*piece) && piece->item == options_.item ? piece : std::nullopt;
  local.require_of_run(*piece);
  require_item(piece->step_folder, piece->item, options_.item);
  return piece;
}

// Throws Error::Kind::kDamaged if some process cannot be served.
void Manager::restore_locally(std::int64_t step, const Location& place,
                              const std::optional<std::string>& kept, const RestoreFunction& attempt,
                              std::vector<std::string>& notes) {
  std::optional<Checkpoint> piece;
  const std::string id = newest_save([&] {
    piece = own_piece(step, kept, notes);
    return piece ? save_id_of(*piece) : "";
  });
  if (id.empty()) throw damaged("no local copy of it can be read");
  // Pieces of an earlier attempt at this step belong to another state.
  if (piece && save_id_of(*piece) != id) piece.reset();

  const auto of_this_save = [&](std::optional<Checkpoint> found) {
    if (!found || save_id_of(*found) != id)
      throw damaged("the processes have read different saves of step {}", step);
    return std::move(*found);
  };
  const auto reopen = [&] {
    std::vector<std::string> repeated;
    return of_this_save(own_piece(step, kept, repeated));
  };
  LocalRestore local(std::move(piece), reopen, attempt);
  const auto read = [&] {
    // A process on its own goes on to the persistent step anyway.
    return local.read({}) ||
           (kept && group_->size() > 1 && local.read([&] { return of_this_save(open_persistent(place)); }));
  };
  const bool is_read = group_->count(read) == group_->size();
  if (local.damage_of_piece()) {
    has_met_damaged_piece_ = true;
    notes.push_back(
        fmt::format("the local copy of step {} does not do: {}", step, first_line(*local.damage_of_piece())));
  }
  if (!is_read) {
    if (group_->size() == 1) throw local.failure();
    relay_what_lacks(step, id, local);
    notes.push_back(
        fmt::format("some processes lacked their shards of step {}, and got them from the others through {}",
                    step, persistent_.folder().shown()));
  }
  last_id_ = id;
  local_holders_[step] = group_->size();
}

// The relay goes away, and the caller may still ask for the iterators. It needs all of them only on another
// number of processes, so a large job that keeps its size does not read them.
void Manager::keep_iterators_in_memory() {
  if (!restored_) return;
  IteratorStates& iterators = restored_->step_content.iterators;
  const bool needs_all =
      std::cmp_not_equal(iterators.count, group_->size()) || group_->size() <= kIteratorKeepers;
  std::map<std::size_t, std::optional<std::string>> states;
  for (std::size_t i = 0; needs_all && i < iterators.count; ++i)
    states[i] = probe([&] { return iterators.read(i); });
  iterators.read = [states](std::size_t i) { return states.contains(i) ? states.at(i) : std::nullopt; };
}

// Throws Error::Kind::kDamaged in all processes unless all have restored their state.
void Manager::relay_what_lacks(std::int64_t step, const std::string& id, LocalRestore& local) {
  const Location folder = persistent_.folder() / kRelayFolder;
  const auto clear = [&] {
    group_->broadcast([&] {
      folder.store->remove(folder.path);
      return std::string();
    });
  };
  Location place;
  const auto new_place = [&](const std::optional<std::string>& name) {
    const std::chrono::nanoseconds now = std::chrono::system_clock::now().time_since_epoch();
    place = folder / name.value_or(fmt::format("{}_{}", now.count(), step));
    return destination_at(place);
  };
  bool is_read = false;
  const auto drops_damaged_piece = [&] {
    const std::optional<Error> damage = local.piece() ? damage_in_piece(*local.piece()) : std::nullopt;
    if (damage) local.drop_piece(*damage);
    has_met_damaged_piece_ |= damage.has_value();
    return damage.has_value();
  };
  const auto send = [&](bool is_everything) {
    Snapshot snapshot = snapshot_of(local.piece(), *group_);
    snapshot.is_piece = true;
    orbax::ChunkOwnership ownership =
        owners_of_pieces(snapshot.tree, id, local.wanted(is_everything), *group_);
    write_pieces(std::move(snapshot), std::move(ownership), new_place, *group_);
  };
  const std::optional<Error> refusal = refusal_of([&] {
    for (int relay = 1; relay <= kRelays && !is_read;) {
      if (group_->count([&] { return local.piece().has_value(); }) == 0) break;
      if (const std::optional<Error> damage = confirmed_damage([&] { send(relay == kRelays); })) {
        // Another replica may have the chunks of a damaged piece.
        if (group_->count(drops_damaged_piece) == 0) throw Error(*damage);
        continue;
      }
      const auto open = [&] { return open_step(place, options_.item); };
      is_read = group_->count([&] { return local.read(open); }) == group_->size();
      ++relay;
    }
    group_->run_on_all([&] {
      if (!local.is_done()) throw local.failure();
      keep_iterators_in_memory();
    });
  });
  clear();
  if (refusal) throw Error(*refusal);
}

}  // namespace tensorferry
