#include "train/tier.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "destination/own_files.h"
#include "format/file_names.h"
#include "format/orbax/reader.h"
#include "store/lazy_snapshot.h"
#include "train/messages.h"

namespace tensorferry {
namespace {

// Returns the entry of `place` if it is a link, which may dangle.
std::optional<Entry> link_at(const Location& place) {
  if (!place.store->traits().renames ||
      place.resolved().path == (place.parent().resolved() / place.name()).path)
    return std::nullopt;
  return Entry{.name = place.name(), .is_link = true};
}

// Returns whether `place` is only a numbered folder into which checkpoints were saved one by one.
// The name `default` is Orbax's for a step's tree, so whoever saves under that name means a step.
bool holds_separate_checkpoints(const Location& place) {
  return !(place / orbax::kStepFile).is_file() && !orbax::is_item(place) &&
         !orbax::is_item(place / "default") && orbax::origin_of(place) == orbax::StepOrigin::kNoManager;
}

RemovedStep remove_step(const Location& place, bool is_retention) {
  RemovedStep removed{place};
  if (const std::optional<Entry> link = link_at(place)) {
    place.store->remove_files(place.parent().path, std::span(&*link, 1));
    return removed;
  }
  Destination step = destination_at(place);
  try {
    if (is_retention && holds_separate_checkpoints(place)) return removed;
    SortedFiles files = sort_step_files(step, occupants(step));
    step.replaced = std::move(files.own);
    const auto is_of_a_tree = [&](const Entry& file) { return orbax::is_item((place / file.name).parent()); };
    if (place.store->traits().renames && !step.replaced.empty() && !orbax::is_item(place) &&
        std::ranges::any_of(files.others, is_of_a_tree)) {
      std::ignore = place.store->compare_and_swap((place / orbax::kRetiredMarker).path, std::nullopt,
                                                  "This step was retired. The rest was put here later.\n");
    }
  } catch (const Error& error) {
    // Another job may be retiring it too.
    if (error.kind() != Error::Kind::kIo || orbax::state_of(place) == orbax::StepState::kFinished) throw;
  }
  if (step.replaced.empty() || !withdraw(step)) return removed;
  for (const Entry& file : step.replaced) {
    if (is_named_by_id(file.name)) removed.data_files.insert(file.name);
  }
  return removed;
}

}  // namespace

std::set<std::int64_t> dropped_by(const Retention& retention, const std::set<std::int64_t>& steps,
                                  std::int64_t durable, const std::set<std::int64_t>& spared) {
  std::set<std::int64_t> dropped;
  std::int64_t seen = 0;
  for (auto step = steps.rbegin(); step != steps.rend() && retention.newest > 0; ++step) {
    if (*step > durable || spared.contains(*step)) continue;
    if (++seen > retention.newest && (retention.period == 0 || *step % retention.period != 0))
      dropped.insert(*step);
  }
  return dropped;
}

Tier::Tier(Location folder) : folder_(std::move(folder)) {
  orbax::Steps steps = orbax::list_steps(folder_);
  prefix_ = steps.prefix;
  bystanders_ = std::move(steps.others);
  for (const std::string& rival : steps.rivals) {
    const std::string other = rival.substr(0, rival.rfind('_') + 1);
    bystanders_.push_back(rival);
    if (prefix_.empty() || other == prefix_) continue;
    throw advise(invalid("{} holds steps that begin with {} and with {}", folder_.shown(), printable(prefix_),
                         printable(other)),
                 {}, "move those that are not this run's to another folder");
  }
  if (orbax::is_usual_prefix(prefix_) || steps.finished.empty()) return;
  // A run that started from a copy of another run's step has that copy as its oldest, followed only by our
  // own steps.
  const auto is_ours = [](const auto& step) {
    return orbax::origin_of(step.second) == orbax::StepOrigin::kOurManager;
  };
  const auto first = steps.finished.begin();
  if (!is_ours(*first) && (steps.finished.size() == 1 || is_ours(*std::next(first))))
    possible_copy_ = first->first;
}

Tier::Tier(Location folder, const std::string& naming) : folder_(std::move(folder)) {
  std::int64_t copy = 0;
  std::tie(prefix_, bystanders_, copy) =
      unpack<std::tuple<std::string, std::vector<std::string>, std::int64_t>>(naming);
  if (copy >= 0) possible_copy_ = copy;
}

std::string Tier::naming() const {
  return pack(std::tuple(prefix_, bystanders_, possible_copy_.value_or(-1)));
}

std::map<std::int64_t, Location> Tier::steps() const { return orbax::list_steps(folder_, prefix_).finished; }

bool Tier::has(std::int64_t step) const {
  return orbax::state_of(place_of(step)) == orbax::StepState::kFinished;
}

std::vector<std::string> Tier::leftovers() const { return orbax::list_steps(folder_, prefix_).unfinished; }

Location Tier::place_of(std::int64_t step) const {
  std::size_t width = 1;
  std::int64_t newest = -1;
  for (const Entry& entry : list_if_present(folder_)) {
    const std::optional<std::int64_t> number =
        entry.name.starts_with(prefix_) ? parse_index(entry.name.substr(prefix_.size())) : std::nullopt;
    if (!entry.is_folder || !number) continue;
    if (number == step) return folder_ / entry.name;
    if (std::exchange(newest, std::max(newest, *number)) < *number)
      width = entry.name[prefix_.size()] == '0' ? entry.name.size() - prefix_.size() : 1;
  }
  return folder_ / fmt::format("{}{:0{}}", prefix_, step, width);
}

std::vector<Entry> Tier::files_of(std::int64_t step) const {
  return occupants(destination_at(place_of(step)));
}

void Tier::set_aside(std::int64_t step, const std::vector<Entry>& files) const {
  Destination damaged = destination_at(place_of(step));
  damaged.replaced = files;
  const Location& place = damaged.place;
  std::string aside = place.name() + ".damaged";
  for (int attempt = 2; (folder_ / aside).stat() || link_at(folder_ / aside); ++attempt)
    aside = fmt::format("{}.damaged-{}", place.name(), attempt);
  if (link_at(place)) {
    std::ignore = place.store->rename(place.path, (folder_ / aside).path);
    place.store->sync(folder_.path);
  } else if (!files.empty()) {
    withdraw(damaged, aside);
  }
}

// The files are listed before the step is checked, so a step that is committed in between is not among them.
void Tier::set_aside_if_unmarked(std::int64_t step) const {
  const Location place = place_of(step);
  const bool is_link = link_at(place).has_value();
  if (!is_link) settle(destination_at(place));
  if (!is_link && !place.is_folder()) return;
  const std::vector<Entry> files = files_of(step);
  if (files.empty() && !is_link) {
    if (flag_in(place) == Flagged::kNo) place.store->remove_empty(place.path);
  } else if (orbax::state_of(place) != orbax::StepState::kFinished) {
    set_aside(step, files);
  }
}

void Tier::remove(std::int64_t step) const { remove_step(place_of(step), /*is_retention=*/false); }

std::set<std::int64_t> Tier::dropped(const Retention& retention, const std::set<std::int64_t>& steps,
                                     std::int64_t durable, std::set<std::int64_t> spared) const {
  if (possible_copy_) spared.insert(*possible_copy_);
  return dropped_by(retention, steps, durable, spared);
}

std::vector<RemovedStep> Tier::retire(
    std::int64_t durable, const std::function<std::set<std::int64_t>(const std::set<std::int64_t>&)>& choose,
    const std::set<std::int64_t>& left_out) const {
  const orbax::Steps steps = orbax::list_steps(folder_, prefix_, left_out);
  // Locks do not reach every host, but nobody still needs to write a step that is older than a finished one.
  for (const auto& [number, place] : steps.interrupted) {
    if (number <= durable && !link_at(place)) clear_attempts(destination_at(place));
  }
  // Orbax may add an ending of its own to a temporary name.
  for (const std::string& name : steps.unfinished) {
    const std::size_t suffix = name.find(fmt::format("{}-", kUnfinishedSuffix));
    if (suffix != std::string::npos && orbax::step_number(name.substr(0, suffix)) <= durable)
      folder_.store->remove((folder_ / name).path);
  }
  std::set<std::int64_t> finished;
  for (const auto& [number, place] : steps.finished) finished.insert(number);
  const std::set<std::int64_t> chosen = choose(finished);
  std::vector<RemovedStep> removed;
  for (auto step = steps.finished.rbegin(); step != steps.finished.rend(); ++step) {
    if (chosen.contains(step->first)) removed.push_back(remove_step(step->second, /*is_retention=*/true));
  }
  return removed;
}

void Tier::remove_again(std::span<const RemovedStep> steps) const {
  if (steps.empty()) return;
  const std::vector<Entry> folders = list_if_present(folder_);
  for (const RemovedStep& step : steps) {
    if (std::ranges::count(folders, step.place.name(), &Entry::name) == 0) continue;
    std::vector<Entry> files = step.place.list_files();
    // Somebody may be copying the step back, or have done so.
    if (std::ranges::any_of(files, [](const Entry& file) { return file.name.ends_with(orbax::kTreeFile); }))
      continue;
    std::erase_if(files, [&](const Entry& file) { return !step.data_files.contains(file.name); });
    folder_.store->remove_files(step.place.path, files);
  }
}

void require_item(const Location& step, const std::string& found, const std::string& wanted) {
  if (wanted.empty() || found == wanted ||
      (orbax::is_main_item_name(found) && !orbax::is_side_item_name(wanted)))
    return;
  throw invalid("{} has no item {}, only {}", step.shown(), printable(wanted), printable(found));
}

Checkpoint open_step(const Location& step, const std::string& item, const std::vector<Location>& more) {
  const auto find = [&](const Location& folder) {
    const bool has_item = !item.empty() && orbax::is_item(folder / item);
    if (!has_item && orbax::declared_items(folder).value_or(std::set<std::string>()).contains(item))
      orbax::require_not_lost(folder, item);
    const std::optional<orbax::Found> found = orbax::find_item(folder, {.item = has_item ? item : ""});
    if (!found) throw damaged("{} holds no tree", folder.shown());
    if (found->item.path != folder.path) require_item(folder, found->item.name(), item);
    return *found;
  };
  const auto items = mapped(more, [&](const Location& other) { return find(other).item; });
  return open_confirmed(step, [&] { return orbax::open_item(find(lazy_snapshot(step)), items); });
}

}  // namespace tensorferry
