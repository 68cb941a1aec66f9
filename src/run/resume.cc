// Which steps a run has, and which of them it resumes from.
#include <fmt/format.h>

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "engine/fill.h"
#include "format/orbax/optimizer_item.h"
#include "run/manager.h"

namespace tensorferry {
namespace {

// For each step, how many of the processes list it.
std::map<std::int64_t, int> tally(Peers& peers, const std::function<std::set<std::int64_t>()>& list) {
  std::map<std::int64_t, int> counts;
  for (const std::string& steps : peers.gather([&] { return fmt::to_string(fmt::join(list(), " ")); })) {
    for (const std::string& word : split(steps, ' ')) {
      if (const std::optional<std::int64_t> step = parse_index(word)) ++counts[*step];
    }
  }
  return counts;
}

std::set<std::int64_t> numbers_of(const Tier& tier) {
  std::set<std::int64_t> numbers;
  for (const auto& [step, place] : tier.steps()) numbers.insert(step);
  return numbers;
}

// False if `work` met damage.
bool survives(const std::function<void()>& work, std::optional<Error>& damage) {
  try {
    work();
    return true;
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::kDamaged) throw;
    damage = error;
    return false;
  }
}

}  // namespace

void Manager::count_local_steps() {
  if (local_) local_holders_ = tally(*peers_, [&] { return local_->steps(); });
}

std::set<std::int64_t> Manager::steps() {
  settle();
  // Several processes must give one answer without meeting, so they go by their last count.
  if (peers_->size() == 1) count_local_steps();
  std::set<std::int64_t> steps = numbers_of(persistent_);
  for (const auto& [step, holders] : local_holders_) {
    if (holders == peers_->size()) steps.insert(step);
  }
  for (const std::int64_t step : damaged_steps()) steps.erase(step);
  return steps;
}

Checkpoint Manager::peek(std::int64_t step) {
  settle();
  if (persistent_.has(step)) return open_step(persistent_.place_of(step), options_.item);
  std::vector<std::string> notes;
  std::optional<Checkpoint> piece = local_ ? local_->open(step, notes) : std::nullopt;
  if (!piece) throw invalid("{} has no step {}", persistent_.folder().shown(), step);
  return std::move(*piece);
}

// A local folder outlives jobs, so it may hold another run, or an abandoned try at a step of this one.
std::optional<Checkpoint> Manager::own_piece(std::int64_t step, bool is_persistent,
                                             std::vector<std::string>& notes) const {
  std::optional<Checkpoint> piece = local_.value().open(step, notes);
  if (!piece) return piece;
  std::optional<Error> damage;
  Provenance kept;
  if (is_persistent &&
      survives([&] { kept = open_step(persistent_.place_of(step), options_.item).provenance; }, damage)) {
    return kept[kSaveId] == piece->provenance.at(kSaveId) ? piece : std::nullopt;
  }
  const std::string& run = piece->provenance[kRunFolder];
  if (run.empty() || run == persistent_.folder().path) return piece;
  throw advise(invalid("{} is a step of the run in {}, not of {}", piece->location.shown(), printable(run),
                       persistent_.folder().shown()),
               "an earlier job used the same local folder.",
               "give each run a local folder of its own, or empty this one");
}

// Returns how many of the processes have a piece of the newest try at `step`. This one's goes into `piece`.
int Manager::agree_on_pieces(std::int64_t step, bool is_persistent, std::optional<Checkpoint>& piece,
                             std::vector<std::string>& notes) const {
  const std::vector<std::string> ids = peers_->gather([&] {
    piece = own_piece(step, is_persistent, notes);
    return piece ? piece->provenance.at(kSaveId) : "";
  });
  // Pieces of an earlier try at this step belong to another state.
  const std::string newest = std::ranges::max(ids);
  if (ids[peers_->rank()] != newest) piece.reset();
  return newest.empty() ? 0 : static_cast<int>(std::ranges::count(ids, newest));
}

// A job may have died between a local save and its copy to the persistent folder.
void Manager::catch_up(std::int64_t resumed, std::vector<std::string>& notes) {
  if (!local_) return;
  const std::map<std::int64_t, int> copied = tally(*peers_, [&] { return numbers_of(persistent_); });
  std::optional<Checkpoint> piece;
  const auto is_due = [&](const auto& held) {
    if (held.first > resumed || copied.lower_bound(held.first) != copied.end()) return false;
    agree_on_pieces(held.first, false, piece, notes);
    const auto tell = [&] { return piece && piece->provenance.contains(kIsDue) ? kIsDue : ""; };
    return std::ranges::count(peers_->gather(tell), kIsDue) > 0;
  };
  const auto newest = std::find_if(local_holders_.rbegin(), local_holders_.rend(), is_due);
  if (newest == local_holders_.rend()) return;
  const std::int64_t step = newest->first;
  notes.push_back(
      fmt::format("step {} had not reached {}, and is copied there now", step, persistent_.folder().shown()));
  copying_step_ = step;
  copying_ = std::async(std::launch::async, [this, step, piece = std::move(piece)] {
    // An older step may have lost a part. The next save makes up for that.
    std::optional<Error> damage;
    if (survives([&] { complete(step, piece, *copy_peers_); }, damage)) retire(step, *copy_peers_);
  });
}

// First from the local folders as they are, then from the persistent one, which the pieces in the local
// folders can complete if it lacks the step.
void Manager::restore_step(std::int64_t step, bool is_persistent, const Attempt& attempt,
                           std::vector<std::string>& notes) {
  std::optional<Checkpoint> piece;
  std::optional<Error> damage;
  if (local_ && local_holders_.contains(step)) {
    const int holders = agree_on_pieces(step, is_persistent, piece, notes);
    const bool is_everywhere = holders == peers_->size();
    if (is_everywhere && survives([&] { peers_->together([&] { attempt(piece.value()); }); }, damage)) return;
    if (damage)
      notes.push_back(fmt::format("the local copy of step {} does not do: {}", step, first_line(*damage)));
    if (!is_persistent && (holders == 0 || peers_->size() == 1))
      throw damage.value_or(damaged("no local copy of it can be read"));
    if (!is_persistent) {
      complete(step, piece, *peers_);
      notes.push_back(fmt::format("step {} was completed into {} from the local folders that have it", step,
                                  persistent_.folder().shown()));
    }
  }
  peers_->together(
      [&] { attempt(orbax::with_optimizer_item(open_step(persistent_.place_of(step), options_.item))); });
}

std::optional<std::int64_t> Manager::restore(std::optional<std::int64_t> step, const Attempt& attempt,
                                             std::vector<std::string>& notes) {
  wait();
  count_local_steps();
  const std::map<std::int64_t, int> persistent = tally(*peers_, [&] { return numbers_of(persistent_); });
  std::map<std::int64_t, int, std::greater<>> candidates(persistent.begin(), persistent.end());
  candidates.insert(local_holders_.begin(), local_holders_.end());
  const std::string run = persistent_.folder().shown();
  if (step && !candidates.contains(*step)) throw invalid("{} has no step {}", run, *step);
  if (const std::vector<std::string> names = persistent_.leftovers(); !names.empty()) {
    notes.push_back(
        fmt::format("left in {} by an interrupted save or removal, and ignored: {}", run, listed(names)));
  }

  std::optional<Error> damage;
  for (const auto& candidate : candidates) {
    const std::int64_t number = candidate.first;
    if (step && number != *step) continue;
    if (survives([&] { restore_step(number, persistent.contains(number), attempt, notes); }, damage)) {
      last_step_ = number;
      if (!step) catch_up(number, notes);
      return number;
    }
    const std::scoped_lock lock(mutex_);
    damaged_.insert(number);
    notes.push_back(fmt::format("step {} is damaged: {}", number, first_line(damage.value())));
  }
  // Shards that were never all written are an interrupted save, and a run may start afresh after that.
  if (!damage ||
      (!step && persistent.empty() && peers_->size() > 1 &&
       std::ranges::all_of(local_holders_, [&](const auto& held) { return held.second < peers_->size(); })))
    return std::nullopt;
  throw about(
      step ? fmt::format("step {} is damaged", *step) : fmt::format("every step of {} is damaged", run),
      *damage);
}

void Manager::pass_over_damage() {
  std::vector<std::string> repeated_by_the_restore;
  const auto read = [&](const Checkpoint& step) { read_through(step.tree, options_.resources); };
  restore(std::nullopt, read, repeated_by_the_restore);
}

}  // namespace tensorferry
