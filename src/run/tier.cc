#include "run/tier.h"

#include <ranges>

#include "core/error.h"
#include "core/text.h"
#include "format/orbax/reader.h"
#include "store/staging.h"

namespace tensorferry {
namespace {

using StepsByPrefix = std::map<std::string, std::map<std::int64_t, Location>>;

StepsByPrefix steps_in(const Location& folder) {
  StepsByPrefix steps;
  if (!folder.is_folder()) return steps;
  for (const Entry& entry : folder.list()) {
    const std::optional<std::int64_t> number = orbax::step_number(entry.name);
    if (!entry.is_folder || !number || entry.name.find(kUnfinishedSuffix) != std::string::npos) continue;
    // A plain number is a step even if it is damaged, while `eval_100` has to show that it is one.
    const Location step = folder / entry.name;
    const std::string prefix = entry.name.substr(0, entry.name.rfind('_') + 1);
    if (prefix.empty() || orbax::is_step(step)) steps[prefix].emplace(*number, step);
  }
  return steps;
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

std::map<std::int64_t, Location> Tier::steps() const { return steps_in(folder_)[prefix_]; }

std::vector<std::string> Tier::leftovers() const {
  std::vector<std::string> names;
  if (!folder_.stat()) return names;
  for (const Entry& entry : folder_.list()) {
    if (entry.is_folder && entry.name.find(kUnfinishedSuffix) != std::string::npos)
      names.push_back(entry.name);
  }
  return names;
}

Location Tier::place_of(std::int64_t step) const {
  const std::map<std::int64_t, Location> all = steps();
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

void Tier::retire(std::int64_t durable, const Retention& retention,
                  const std::set<std::int64_t>& spared) const {
  Store& store = *folder_.store;
  const std::map<std::int64_t, Location> all = steps();
  std::int64_t seen = 0;
  for (auto step = all.rbegin(); step != all.rend() && retention.newest > 0; ++step) {
    const auto& [number, place] = *step;
    if (number > durable || spared.contains(number)) continue;
    if (++seen <= retention.newest || (retention.period > 0 && number % retention.period == 0)) continue;
    const std::string doomed = fmt::format("{}{}-removed", place.path, kUnfinishedSuffix);
    store.remove(doomed);
    store.rename(place.path, doomed);
  }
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
  return orbax::open_item(find(step), items);
}

}  // namespace tensorferry
