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
#include "train/messages.h"
#include "view/lower.h"
#include "view/views.h"

namespace tensorferry {

namespace {

// Returns the chunks of `tree` that one of `size` processes reads: an equal share of them. Of a local
// checkpoint it reads its whole piece, and what else it has of that share.
Tree share_of(const Tree& tree, bool is_local, int rank, int size) {
  std::int64_t total = 0;
  for (const Tensor& tensor : tensors_of(tree)) total += tensor.bytes();
  Tree share;
  std::int64_t dealt = 0;
  for (const Leaf& leaf : tree) {
    if (!leaf.tensor || leaf.tensor.bytes() == 0) continue;
    const Source& source = source_of(leaf.tensor);
    for (std::int64_t chunk = 0, chunks = source.grid().size(); chunk < chunks; ++chunk) {
      const Box box = source.grid().box(chunk);
      const bool is_in_share = dealt / ceil_div(total, size) == rank;
      const bool is_own =
          is_local ? is_in_piece(source, chunk) || (is_in_share && source.has(chunk)) : is_in_share;
      dealt += volume(box.shape) * size_of(source.dtype());
      if (!is_own) continue;
      Tensor& part = share.emplace_back(leaf).tensor;
      for (int axis = 0; axis < part.rank(); ++axis)
        part = slice(part, axis, box.origin[axis], box.origin[axis] + box.shape[axis]);
    }
  }
  return share;
}

// Returns what peek() needs of a checkpoint, without the index of its chunks.
Checkpoint without_data(Checkpoint checkpoint) {
  for (Leaf& leaf : checkpoint.tree) {
    if (leaf.tensor) leaf.tensor = zeros(leaf.tensor.dtype(), leaf.tensor.shape());
  }
  return checkpoint;
}

}  // namespace

Manager::Tally Manager::tally(const std::function<std::set<std::int64_t>()>& list) const {
  const auto add_up = [](const std::vector<std::string>& lists) {
    Tally counts;
    for (const std::string& steps : lists) {
      for (const std::int64_t step : unpack<std::set<std::int64_t>>(steps)) ++counts[step];
    }
    return ProcessGroup::Verdict{pack(counts)};
  };
  return unpack<Tally>(group_->decide([&] { return pack(list()); }, add_up).common);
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
  std::unique_lock lock(mutex_);
  const bool is_known = remembers_steps_ && listing_ != Listing::kInDoubt;
  lock.unlock();
  std::set<std::int64_t> steps = is_known ? listed_steps() : confirmed_steps(persistent_);
  for (const auto& [step, holders] : local_holders_) {
    if (holders == group_->size()) steps.insert(step);
  }
  unmark_changed_steps();
  for (const std::int64_t step : damaged_steps()) steps.erase(step);
  return steps;
}

Checkpoint Manager::peek(std::int64_t step) {
  wait_for_save();
  if (restored_ && step == last_step_ && restored_->step == step) return *restored_;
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
  std::optional<Checkpoint> piece = local_ ? own_piece(step, std::nullopt, notes) : std::nullopt;
  if (!piece) throw invalid("{} has no step {}", persistent_.folder().shown(), step);
  return std::move(*piece);
}

Checkpoint Manager::open_persistent(const Location& place) const {
  return orbax::with_optimizer_item(open_step(place, options_.item));
}

// Tries the local folders, and then the persistent one alone.
Manager::Reading Manager::restore_step(std::int64_t step, bool is_persistent, const RestoreFunction& attempt,
                                       std::vector<std::string>& notes) {
  const bool is_local = local_ && local_holders_.contains(step);
  const auto [name, ids] = unpack<std::pair<std::string, std::vector<std::string>>>(group_->broadcast([&] {
    const Location place =
        is_persistent ? persistent_.place_of(step) : persistent_.folder() / std::to_string(step);
    const std::optional<std::string> id = is_persistent && is_local ? id_in(place) : std::nullopt;
    return pack(std::pair(place.name(), id ? std::vector{*id} : std::vector<std::string>()));
  }));
  const Location place = persistent_.folder() / name;
  restored_.reset();
  const auto keep_and_attempt = [&](const Checkpoint& checkpoint) {
    attempt(checkpoint);
    if (group_->size() > 1) restored_ = without_data(checkpoint);
  };
  Reading reading;
  if (is_local) {
    try {
      restore_locally(step, place, ids.empty() ? std::nullopt : std::optional(ids.front()), keep_and_attempt,
                      notes);
    } catch (const Error& error) {
      if (error.kind() != Error::Kind::kDamaged) throw;
      reading.damage = error;
    }
  }
  if (!is_local || (reading.damage && is_persistent)) {
    int reads = 0;
    const auto read = [&] {
      if (++reads > 1) reading.version = version_of_files(place);
      const Checkpoint checkpoint = open_persistent(place);
      keep_and_attempt(checkpoint);
      return save_id_of(checkpoint);
    };
    const auto compare = [&](const std::vector<std::string>& saves) {
      if (std::ranges::count(saves, saves.front()) != std::ssize(saves))
        throw damaged("the processes have read different saves of step {}", step);
      return ProcessGroup::Verdict{saves.front()};
    };
    reading.damage = confirmed_damage([&] { last_id_ = group_->decide(read, compare).common; });
  }
  if (!reading.damage) last_step_ = step;
  return reading;
}

// Returns whether `step` has disappeared from a tier that listed it.
bool Manager::was_retired(std::int64_t step, bool is_persistent) {
  const auto holders = [&] { return local_holders_.contains(step) ? local_holders_.at(step) : 0; };
  const int before = holders();
  count_local_steps();
  const std::string gone =
      group_->broadcast([&] { return is_persistent && !persistent_.has(step) ? "1" : ""; });
  return holders() < before || !gone.empty();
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

// Returns the persistent steps, as the first process finds them. Leftovers are named in `notes`, unless that
// is null.
std::set<std::int64_t> Manager::list_for_restore(std::vector<std::string>* notes) {
  using Found = std::pair<std::vector<std::string>, std::set<std::int64_t>>;
  const auto check = [&] {
    if (local_) local_->require_no_other_owner();
    return std::string();
  };
  const auto list = [&](const std::vector<std::string>& /*results*/) {
    std::vector<std::string> leftovers =
        notes != nullptr ? persistent_.leftovers() : std::vector<std::string>();
    return ProcessGroup::Verdict{pack(Found(std::move(leftovers), confirmed_steps(persistent_)))};
  };
  const auto [leftovers, steps] = unpack<Found>(group_->decide(check, list).common);
  if (notes != nullptr && !leftovers.empty()) {
    notes->push_back(fmt::format("left in {} by an interrupted save or removal, and ignored: {}",
                                 persistent_.folder().shown(), listed(leftovers)));
  }
  set_listing(Listing::kCurrent, steps);
  return steps;
}

std::optional<std::int64_t> Manager::restore(std::optional<std::int64_t> step, const RestoreFunction& attempt,
                                             std::vector<std::string>& notes) {
  drain();
  const std::string run = persistent_.folder().shown();
  std::optional<std::int64_t> retired;
  for (int round = 0; round < kMostRetirements; ++round) {
    count_local_steps();
    const std::set<std::int64_t> persistent = list_for_restore(round == 0 ? &notes : nullptr);
    std::map<std::int64_t, int, std::greater<>> candidates(local_holders_.begin(), local_holders_.end());
    for (const std::int64_t number : persistent) candidates.try_emplace(number);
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
    // A local step of which a host has no piece was interrupted, or went with that host. The job then falls
    // back to the persistent folder, and if that has no step yet, to the start of the run.
    if (!step && !retired && persistent.empty() && group_->size() > 1 &&
        std::ranges::all_of(local_holders_, [&](const auto& held) { return held.second < group_->size(); }) &&
        group_->count([&] { return has_met_damaged_piece_; }) == 0) {
      notes.push_back(fmt::format("no local step has all of its shards, and {} has no step yet", run));
      return std::nullopt;
    }
    throw about(
        step ? fmt::format("step {} is damaged", *step) : fmt::format("every step of {} is damaged", run),
        *reading.damage);
  }
  throw step_removed(retired.value(), persistent_.folder());
}

void Manager::read_share(const Checkpoint& checkpoint, int rank, int size) const {
  const IteratorStates& iterators = checkpoint.step_content.iterators;
  for (std::size_t process = rank; process < iterators.count && !checkpoint.is_local; process += size)
    std::ignore = iterators.read(process);
  const Tree share = size == 1 ? checkpoint.tree : share_of(checkpoint.tree, checkpoint.is_local, rank, size);
  std::atomic<bool> cancel = false;
  Resources resources = options_.resources;
  resources.cancel = &cancel;
  forward_stop(cancel, [&] { read_through(share, resources); });
}

void Manager::skip_damaged_steps() {
  std::vector<std::string> repeated_by_the_restore;
  restore(
      std::nullopt, [&](const Checkpoint& step) { read_share(step, group_->rank(), group_->size()); },
      repeated_by_the_restore);
}

}  // namespace tensorferry
