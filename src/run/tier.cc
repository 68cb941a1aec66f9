#include "run/tier.h"

#include <algorithm>
#include <array>
#include <mutex>

#include "core/error.h"
#include "core/parallel.h"
#include "core/text.h"
#include "format/orbax/reader.h"
#include "store/staging.h"

namespace tensorferry {
namespace {

using Steps = std::map<std::int64_t, Location>;
using StepsByPrefix = std::map<std::string, Steps>;

// Trainers keep further copies under such names, in a folder that may have no step of the run yet.
constexpr auto kSideCopies = std::to_array<std::string_view>({"best", "eval", "export"});

bool is_side_copy(const std::string& prefix) {
  return std::ranges::any_of(
      split(prefix, '_'), [](const std::string& word) { return std::ranges::count(kSideCopies, word) > 0; });
}

// Finished or not, where only a marker tells.
StepsByPrefix steps_in(const Location& folder) {
  StepsByPrefix steps;
  if (!folder.is_folder()) return steps;
  const std::vector<Entry> entries = folder.list();
  std::mutex adding;
  parallel_for(entries.size(), requests_in_flight(folder), [&](std::size_t i) {
    const std::string& name = entries[i].name;
    const std::optional<std::int64_t> number = orbax::step_number(name);
    if (!entries[i].is_folder || !number || name.find(kUnfinishedSuffix) != std::string::npos) return;
    // A plain number is a step even if it is damaged, while `step_100` has to show that it is one.
    const Location step = folder / name;
    const std::string prefix = name.substr(0, name.rfind('_') + 1);
    if (!prefix.empty() && (is_side_copy(prefix) || !orbax::is_step(step.snapshot(false)))) return;
    const std::scoped_lock lock(adding);
    steps[prefix].emplace(*number, step);
  });
  return steps;
}

// Takes those that lack their marker out of `steps`, and returns them.
Steps take_unmarked(Steps& steps) {
  std::vector<std::pair<std::int64_t, Location>> all(steps.begin(), steps.end());
  Steps unmarked;
  std::mutex moving;
  parallel_for(all.size(), all.empty() ? 1 : requests_in_flight(all.front().second), [&](std::size_t i) {
    if (!orbax::lacks_marker(all[i].second)) return;
    const std::scoped_lock lock(moving);
    unmarked.insert(steps.extract(all[i].first));
  });
  return unmarked;
}

}  // namespace

Tier::Tier(Location folder) : folder_(std::move(folder)) {
  const StepsByPrefix steps = steps_in(folder_);
  if (steps.empty() || steps.contains("")) return;
  prefix_ = steps.begin()->first;
  if (steps.size() == 1) return;
  throw advise(invalid("{} holds steps that begin with {} and with {}", folder_.shown(), printable(prefix_),
                       printable(steps.rbegin()->first)),
               {}, "move those that are not this run's to another folder");
}

std::map<std::int64_t, Location> Tier::steps() const {
  Steps steps = steps_in(folder_)[prefix_];
  take_unmarked(steps);
  return steps;
}

bool Tier::has(std::int64_t step) const {
  const Location place = place_of(step);
  return place.stat() && !orbax::lacks_marker(place);
}

std::vector<std::string> Tier::leftovers() const {
  std::vector<std::string> names;
  if (!folder_.stat()) return names;
  if (!folder_.store->traits().renames) {
    Steps steps = steps_in(folder_)[prefix_];
    for (const auto& [number, place] : take_unmarked(steps)) names.push_back(place.name());
  }
  for (const Entry& entry : folder_.list()) {
    if (entry.is_folder && entry.name.find(kUnfinishedSuffix) != std::string::npos)
      names.push_back(entry.name);
  }
  return names;
}

Location Tier::place_of(std::int64_t step) const {
  const Steps all = steps_in(folder_)[prefix_];
  if (all.contains(step)) return all.at(step);
  if (all.empty()) return folder_ / (prefix_ + std::to_string(step));
  const std::string model = all.rbegin()->second.name();
  const std::size_t digits = model.rfind('_') + 1;
  return folder_ / fmt::format("{}{:0{}}", model.substr(0, digits), step,
                               model[digits] == '0' ? model.size() - digits : 1);
}

void Tier::set_aside(std::int64_t step) const {
  const Location place = place_of(step);
  std::string aside = place.path + ".damaged";
  for (int attempt = 2; folder_.store->stat(aside); ++attempt)
    aside = fmt::format("{}.damaged-{}", place.path, attempt);
  folder_.store->rename(place.path, aside);
  folder_.store->sync(folder_.path);
}

void Tier::set_aside_if_unmarked(std::int64_t step) const {
  if (folder_.store->traits().renames) return;
  const Location place = place_of(step);
  if (place.stat() && orbax::lacks_marker(place) && !is_flagged(place)) set_aside(step);
}

void Tier::retire(std::int64_t durable, const Retention& retention, const std::set<std::int64_t>& spared,
                  std::optional<std::int64_t> in_use) const {
  Store& store = *folder_.store;
  const bool renames = store.traits().renames;
  Steps all = steps_in(folder_)[prefix_];
  // A bucket has no locks, but nobody still writes a step that is older than a finished one.
  for (const auto& [number, place] : take_unmarked(all)) {
    if (number < durable && is_flagged(place)) discard(place);
  }
  std::int64_t seen = 0;
  for (auto step = all.rbegin(); step != all.rend() && retention.newest > 0; ++step) {
    const auto& [number, place] = *step;
    if (number > durable || spared.contains(number)) continue;
    // A folder of results may be named after a seed or a year.
    if (renames && !orbax::is_step(place)) continue;
    if (++seen <= retention.newest || (retention.period > 0 && number % retention.period == 0)) continue;
    if (number == in_use) continue;
    if (!renames) {
      discard(place);
      continue;
    }
    const std::string doomed = fmt::format("{}{}-removed", place.path, kUnfinishedSuffix);
    store.remove(doomed);
    store.rename(place.path, doomed);
  }
  if (!renames) return;
  const std::vector<std::string> names = leftovers();
  // The new names must be durable first, or a power cut could bring back half a step.
  if (!names.empty()) store.sync(folder_.path);
  for (const std::string& name : names) {
    const std::string path = (folder_ / name).path;
    if (const std::shared_ptr<void> claim = store.claim(path)) store.remove(path);
  }
}

Checkpoint open_step(const Location& step, const std::string& item, const std::vector<Location>& more) {
  const auto find = [&](const Location& folder) {
    // The item's name is a preference: it may have changed in the course of a run.
    const bool has_item = !item.empty() && orbax::is_item(folder / item);
    const std::optional<orbax::Found> found = orbax::find_item(folder, {.item = has_item ? item : ""});
    if (!found) throw damaged("{} holds no tree", folder.shown());
    return *found;
  };
  std::vector<Location> items;
  items.reserve(more.size());
  for (const Location& other : more) items.push_back(find(other).item);
  return orbax::open_item(find(step.snapshot(true)), items);
}

}  // namespace tensorferry
