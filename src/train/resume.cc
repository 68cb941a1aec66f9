// Finds which steps a run has, and which of them it resumes from.
#include <fmt/format.h>

#include <algorithm>

#include "core/error.h"
#include "core/stop.h"
#include "core/text.h"
#include "engine/fill.h"
#include "format/orbax/reader.h"
#include "train/confirm.h"
#include "train/manager.h"

namespace tensorferry {

Manager::Tally Manager::tally(const std::function<std::set<std::int64_t>()>& list) const {
  Tally counts;
  for (const std::string& steps :
       group_->all_gather([&] { return fmt::to_string(fmt::join(list(), " ")); })) {
    for (const std::string& word : split(steps, ' ')) {
      if (const std::optional<std::int64_t> step = parse_index(word)) ++counts[*step];
    }
  }
  return counts;
}

void Manager::count_local_steps() {
  if (local_) local_holders_ = tally([&] { return local_->steps(); });
}

std::set<std::int64_t> Manager::damaged_steps() {
  const std::scoped_lock lock(mutex_);
  std::set<std::int64_t> steps;
  for (const auto& [step, version] : damaged_) steps.insert(step);
  return steps;
}

void Manager::unmark(std::int64_t step) {
  const std::scoped_lock lock(mutex_);
  damaged_.erase(step);
}

// Another job may have saved a damaged step anew, or somebody may have repaired it.
void Manager::unmark_changed_steps() {
  for (const std::int64_t step : damaged_steps()) {
    const std::string version = persistent_.has(step) ? version_of_files(persistent_.place_of(step)) : "";
    const std::scoped_lock lock(mutex_);
    if (const auto mark = damaged_.find(step); mark != damaged_.end() && mark->second != version)
      damaged_.erase(mark);
  }
}

std::set<std::int64_t> Manager::steps() {
  wait_for_save();
  // Several processes must give one answer without communicating, so they use their last count.
  if (group_->size() == 1) count_local_steps();
  if (local_) local_->require_no_other_owner();
  std::set<std::int64_t> steps = confirmed_steps(persistent_);
  for (const auto& [step, holders] : local_holders_) {
    if (holders == group_->size()) steps.insert(step);
  }
  unmark_changed_steps();
  for (const std::int64_t step : damaged_steps()) steps.erase(step);
  return steps;
}

Checkpoint Manager::peek(std::int64_t step) {
  wait_for_save();
  if (persistent_.has(step)) {
    try {
      return open_step(persistent_.place_of(step), options_.item);
    } catch (const Error& error) {
      if (error.kind() == Error::Kind::kCancelled || persistent_.has(step)) throw;
      throw step_removed(step, persistent_.folder());
    }
  }
  if (local_) local_->require_no_other_owner();
  std::vector<std::string> notes;
  std::optional<Checkpoint> piece = local_ ? own_piece(step, false, notes) : std::nullopt;
  if (!piece) throw invalid("{} has no step {}", persistent_.folder().shown(), step);
  return std::move(*piece);
}

// A local folder outlives jobs, so it may hold another run, or an abandoned attempt at a step of this one.
std::optional<Checkpoint> Manager::own_piece(std::int64_t step, bool is_persistent,
                                             std::vector<std::string>& notes) const {
  const LocalTier& local = local_.value();
  std::optional<Checkpoint> piece = local.open(step, notes);
  if (!piece) return piece;
  std::string kept;
  if (is_persistent &&
      !confirmed_damage([&] { kept = save_id_of(open_step(persistent_.place_of(step), options_.item)); })) {
    return kept == save_id_of(*piece) && piece->item == options_.item ? piece : std::nullopt;
  }
  local.require_of_run(*piece);
  require_item(piece->step_folder, piece->item, options_.item);
  return piece;
}

// Returns how many processes have a piece of the newest attempt at `step`. This process's goes into `piece`.
int Manager::agree_on_pieces(std::int64_t step, bool is_persistent, std::optional<Checkpoint>& piece,
                             std::vector<std::string>& notes) const {
  const std::vector<std::string> ids = group_->all_gather([&] {
    piece = own_piece(step, is_persistent, notes);
    return piece ? save_id_of(*piece) : "";
  });
  // Pieces of an earlier attempt at this step belong to another state.
  const std::string newest = std::ranges::max(ids);
  if (ids[group_->rank()] != newest) piece.reset();
  return newest.empty() ? 0 : static_cast<int>(std::ranges::count(ids, newest));
}

void Manager::restore_from(std::int64_t step, const std::function<Checkpoint()>& open,
                           const RestoreFunction& attempt) {
  const std::vector<std::string> ids = group_->all_gather([&] {
    const Checkpoint checkpoint = open();
    attempt(checkpoint);
    return save_id_of(checkpoint);
  });
  if (std::ranges::count(ids, ids.front()) != std::ssize(ids))
    throw damaged("the processes have read different saves of step {}", step);
  last_step_ = step;
  last_id_ = ids.front();
}

// Tries the local folders as they are, and then the persistent one, which the local pieces can complete if it
// lacks the step.
Manager::Reading Manager::restore_step(std::int64_t step, bool is_persistent, const RestoreFunction& attempt,
                                       std::vector<std::string>& notes) {
  Reading reading;
  if (local_ && local_holders_.contains(step)) {
    std::optional<Checkpoint> piece;
    std::vector<std::string> lost_pieces;
    int holders = 0;
    const auto open_pieces = [&] {
      lost_pieces.clear();
      holders = agree_on_pieces(step, is_persistent, piece, lost_pieces);
    };
    reading.damage = confirmed_damage([&] {
      open_pieces();
      if (holders == group_->size())
        restore_from(
            step, [&] { return piece.value(); }, attempt);
    });
    append(notes, lost_pieces);
    if (!reading.damage && holders == group_->size()) return reading;
    if (reading.damage)
      notes.push_back(
          fmt::format("the local copy of step {} does not do: {}", step, first_line(*reading.damage)));
    if (!is_persistent) {
      if (holders == 0 || group_->size() == 1)
        return {reading.damage.value_or(damaged("no local copy of it can be read"))};
      reading.damage = confirmed_damage([&] {
        open_pieces();
        copy_to_persistent(step, piece, *group_);
      });
      if (reading.damage) return reading;
      notes.push_back(fmt::format("step {} was completed into {} from the local folders that have it", step,
                                  persistent_.folder().shown()));
    }
  }
  int reads = 0;
  const auto open = [&] {
    const Location place = persistent_.place_of(step);
    if (reads > 1) reading.version = version_of_files(place);
    return orbax::with_optimizer_item(open_step(place, options_.item));
  };
  reading.damage = confirmed_damage([&] {
    ++reads;
    restore_from(step, open, attempt);
  });
  return reading;
}

// Returns whether `step` has disappeared from a tier that listed it.
bool Manager::was_retired(std::int64_t step, bool is_persistent) {
  const auto holders = [&] { return local_holders_.contains(step) ? local_holders_.at(step) : 0; };
  const int before = holders();
  count_local_steps();
  const std::vector<std::string> gone =
      group_->all_gather([&] { return is_persistent && !persistent_.has(step) ? "1" : ""; });
  return holders() < before || !std::ranges::all_of(gone, &std::string::empty);
}

// A step that is removed while it is read can fail in any way, and such a failure does not mean damage.
Manager::Reading Manager::try_step(std::int64_t step, bool is_persistent, const RestoreFunction& attempt,
                                   std::vector<std::string>& notes) {
  const std::size_t earlier_notes = notes.size();
  Reading reading;
  std::exception_ptr failure;
  try {
    reading = restore_step(step, is_persistent, attempt, notes);
    if (!reading.damage) return reading;
  } catch (const std::exception& error) {
    if (as_error(error).kind() == Error::Kind::kCancelled) throw;
    failure = std::current_exception();
  }
  if (was_retired(step, is_persistent)) {
    notes.resize(earlier_notes);
    return {.is_retired = true};
  }
  if (failure) std::rethrow_exception(failure);
  return reading;
}

std::optional<std::int64_t> Manager::restore(std::optional<std::int64_t> step, const RestoreFunction& attempt,
                                             std::vector<std::string>& notes) {
  drain();
  const std::string run = persistent_.folder().shown();
  std::optional<std::int64_t> retired;
  for (int round = 0; round < kMostRetirements; ++round) {
    count_local_steps();
    const Tally persistent = tally([&] {
      if (local_) local_->require_no_other_owner();
      const std::vector<std::string> names =
          round == 0 ? persistent_.leftovers() : std::vector<std::string>();
      if (!names.empty())
        notes.push_back(
            fmt::format("left in {} by an interrupted save or removal, and ignored: {}", run, listed(names)));
      return confirmed_steps(persistent_);
    });
    std::map<std::int64_t, int, std::greater<>> candidates(persistent.begin(), persistent.end());
    candidates.insert(local_holders_.begin(), local_holders_.end());
    if (step) std::erase_if(candidates, [&](const auto& candidate) { return candidate.first != *step; });
    if (candidates.empty()) {
      if (retired) break;
      if (step) throw invalid("{} has no step {}", run, *step);
      if (const std::vector<std::string>& names = persistent_.bystanders(); !names.empty())
        notes.push_back(fmt::format("in {}, and no steps of the run: {}", run, listed(names)));
      return std::nullopt;
    }

    Reading reading;
    for (const auto& [number, listings] : candidates) {
      reading = try_step(number, persistent.contains(number), attempt, notes);
      if (reading.is_retired) {
        retired = number;
        break;
      }
      if (!reading.damage) {
        unmark(number);
        catch_up(notes);
        return number;
      }
      const std::scoped_lock lock(mutex_);
      damaged_[number] = reading.version;
      notes.push_back(fmt::format("step {} is damaged: {}", number, first_line(*reading.damage)));
    }
    if (!reading.damage) continue;
    // Shards that were never all written are an interrupted save, and a run may start afresh after that.
    if (!step && !retired && persistent.empty() && group_->size() > 1 &&
        std::ranges::all_of(local_holders_, [&](const auto& held) { return held.second < group_->size(); }))
      return std::nullopt;
    throw about(
        step ? fmt::format("step {} is damaged", *step) : fmt::format("every step of {} is damaged", run),
        *reading.damage);
  }
  throw step_removed(retired.value(), persistent_.folder());
}

void Manager::read_all(const Checkpoint& checkpoint) const {
  std::atomic<bool> cancel = false;
  Resources resources = options_.resources;
  resources.cancel = &cancel;
  forward_stop(cancel, [&] { read_through(checkpoint.tree, resources); });
}

void Manager::skip_damaged_steps() {
  std::vector<std::string> repeated_by_the_restore;
  restore(
      std::nullopt, [&](const Checkpoint& step) { read_all(step); }, repeated_by_the_restore);
}

}  // namespace tensorferry
