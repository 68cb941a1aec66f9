#include "format/orbax/folders.h"

#include <algorithm>
#include <array>
#include <mutex>

#include "core/error.h"
#include "core/parallel.h"
#include "core/text.h"
#include "format/ocdbt/database.h"
#include "format/orbax/tree_metadata.h"
#include "store/staging.h"

namespace tensorferry::orbax {
namespace {

using Names = std::vector<std::string>;

// What trainers call the item with the weights, and the items beside it.
constexpr auto kMainItems = std::to_array<std::string_view>(
    {"items", "default", "params", "model_params", "state", "model", "pytree"});
constexpr auto kSideItems = std::to_array<std::string_view>(
    {"optimizer_state", "opt_state", "optimizer", "config", "metrics", "iter"});

bool is_unfinished(std::string_view name) { return name.find(kUnfinishedSuffix) != std::string_view::npos; }

Names items_of(const Location& step) {
  Names items;
  for (const Entry& entry : step.list()) {
    if (entry.is_folder && !is_unfinished(entry.name) && is_item(step / entry.name))
      items.push_back(entry.name);
  }
  return items;
}

std::string choose_item(const Location& step, const Names& items, const std::string& wanted) {
  if (items.empty())
    throw advise(damaged("the step {} holds no tree", step.shown()), "it was only partly copied or deleted.");
  if (!wanted.empty()) {
    if (std::ranges::count(items, wanted) > 0) return wanted;
    throw invalid("{} has no item {}, only: {}", step.shown(), printable(wanted), listed(items));
  }
  Names main = items;
  Names not_side = items;
  std::erase_if(main, [](const std::string& item) { return std::ranges::count(kMainItems, item) == 0; });
  std::erase_if(not_side, [](const std::string& item) { return std::ranges::count(kSideItems, item) > 0; });
  for (const Names& candidates : {items, not_side, main}) {
    if (candidates.size() == 1) return candidates.front();
  }
  throw advise(invalid("{} has several items: {}", step.shown(), listed(items)), {},
               "choose one with --item NAME, or give its path");
}

// A conversion flags the run, and a save the step.
bool was_interrupted(const Location& folder) {
  return is_flagged(folder) || is_flagged(folder.parent()) || is_flagged(folder.parent().parent());
}

Error unfinished_error(const Error& error) {
  return advise(error, "a save was interrupted, or is still running.");
}

Error unmarked_error(const Location& folder) {
  return advise(
      invalid("{} looks unfinished: it has no {}, which is what marks a finished checkpoint in a bucket",
              folder.shown(), kCommitMarker),
      "a save was interrupted or is still running, or the checkpoint was copied from a disk, where it needs "
      "no marker.",
      fmt::format(
          "read all of it, which changes nothing:\n  tensorferry check {}\nIf it is whole, put an empty "
          "{} into the step's folder and into each item's",
          shell_word(folder.shown()), kCommitMarker));
}

// Nothing if `run` has no steps. A store without rename has only the marker to tell a finished one.
std::optional<Location> choose_step(const Location& run, const std::optional<std::int64_t>& wanted,
                                    Unmarked policy, Names& notes) {
  std::multimap<std::int64_t, std::string> steps;
  std::multimap<std::int64_t, std::string> unmarked;
  Names unfinished;
  const std::vector<Entry> entries = run.list();
  std::mutex sorting;
  parallel_for(entries.size(), requests_in_flight(run), [&](std::size_t i) {
    const std::string& name = entries[i].name;
    const std::optional<std::int64_t> number = step_number(name.substr(0, name.find(kUnfinishedSuffix)));
    if (!entries[i].is_folder || !number) return;
    const bool is_finished = !is_unfinished(name) && !lacks_marker(run / name);
    const bool may_be_whole = !is_finished && !is_unfinished(name) && !was_interrupted(run / name);
    const std::scoped_lock lock(sorting);
    if (is_finished) steps.emplace(*number, name);
    if (!is_finished) unfinished.push_back(name);
    if (may_be_whole) unmarked.emplace(*number, name);
  });
  std::ranges::sort(unfinished, natural_less);
  if (wanted) std::erase_if(unmarked, [&](const auto& step) { return step.first != *wanted; });
  const bool has_step =
      std::ranges::any_of(steps, [&](const auto& step) { return is_step(run / step.second); });
  if (!unmarked.empty() && (!has_step || (wanted && !steps.contains(*wanted)))) {
    if (policy == Unmarked::kOpen) return run / unmarked.rbegin()->second;
    throw unmarked_error(run / unmarked.rbegin()->second);
  }
  if (!has_step) {
    if (unfinished.empty()) return std::nullopt;
    throw unfinished_error(invalid("{} has only unfinished steps: {}", run.shown(), listed(unfinished)));
  }
  if (!unfinished.empty()) notes.push_back("passed over as unfinished: " + listed(unfinished));
  const auto prefix = [](const std::string& name) {
    return name.substr(0, name.find_last_not_of("0123456789") + 1);
  };
  Names all;
  Names chosen;
  const auto& [newest, newest_name] = *steps.rbegin();
  for (const auto& [number, name] : steps) {
    all.push_back(name);
    // Under another prefix, a smaller number is not an older step.
    if (number == wanted.value_or(newest) ||
        (!wanted && prefix(name) != prefix(newest_name) && is_step(run / name))) {
      chosen.push_back(name);
    }
  }
  if (chosen.empty())
    throw invalid("{} has no step {}, only: {}", run.shown(), wanted.value_or(0), listed(all, 20));
  if (chosen.size() > 1) {
    throw advise(invalid("{} holds several checkpoints: {}", run.shown(), listed(chosen)), {},
                 "give the path of one");
  }
  return run / chosen.front();
}

}  // namespace

std::optional<std::int64_t> step_number(std::string_view name) {
  return parse_index(name.substr(name.rfind('_') + 1));
}

bool is_item(const Location& folder) {
  return (folder / kTreeFile).is_file() || (folder / kAggregateFile).is_file() ||
         (folder / ocdbt::kManifestFile).is_file();
}

bool lacks_marker(const Location& folder) {
  return !folder.store->traits().renames && !(folder / kCommitMarker).is_file();
}

bool is_step(const Location& folder) {
  return is_item(folder) || (folder / kStepFile).is_file() ||
         std::ranges::any_of(items_of(folder), [](const std::string& item) { return !step_number(item); });
}

std::optional<Found> find_item(const Location& folder, const Selection& selection, Unmarked unmarked) {
  Found found{folder, folder};
  if (!is_step(folder)) {
    // MaxText keeps a run's steps in `checkpoints`, beside its logs.
    const Location run = (folder / "checkpoints").is_folder() ? folder / "checkpoints" : folder;
    const std::optional<Location> step = choose_step(run, selection.step, unmarked, found.notes);
    if (!step) return std::nullopt;
    found.item = found.step_folder = *step;
  }
  if (!is_item(found.item)) {
    Names items = items_of(found.step_folder);
    const std::string item = choose_item(found.step_folder, items, selection.item);
    found.item = found.step_folder / item;
    std::erase(items, item);
    if (!items.empty() && selection.item.empty())
      found.notes.push_back("other items of this step: " + listed(items));
  } else if (const Location own = found.item.resolved();
             !(own / kStepFile).is_file() && !step_number(own.name()) &&
             (step_number(own.parent().name()) || (own.parent() / kStepFile).is_file())) {
    found.step_folder = own.parent();
  }

  const std::string step_name = found.step_folder.resolved().name();
  const std::string item_name = found.item.resolved().name();
  found.step = step_number(found.step_folder.name());
  if (!found.step) found.step = step_number(step_name);
  const bool is_unmarked = lacks_marker(found.item) || lacks_marker(found.step_folder);
  if (is_unfinished(step_name) || is_unfinished(found.item.resolved().path) ||
      (is_unmarked && was_interrupted(found.item))) {
    throw unfinished_error(invalid("{} is unfinished", found.item.shown()));
  }
  // Orbax asks for the step's marker only where it looks for steps, and for the item's where it loads one.
  if (lacks_marker(found.item) && (found.item.path == folder.path || lacks_marker(found.step_folder))) {
    if (unmarked == Unmarked::kRefuse) throw unmarked_error(found.item);
    found.notes.push_back(fmt::format(
        "it has no {0}, so other commands take it for unfinished. If it is whole, put an empty {0} into {1}",
        kCommitMarker,
        found.item.path == found.step_folder.path
            ? found.item.shown()
            : found.step_folder.shown() + " and " + found.item.shown()));
  }
  if (selection.step && selection.step != found.step)
    throw invalid("{} is not step {}", found.item.shown(), *selection.step);
  if (!selection.item.empty() && selection.item != found.item.name() && selection.item != item_name) {
    throw invalid("{} has no item {}", found.item.shown(), printable(selection.item));
  }
  return found;
}

}  // namespace tensorferry::orbax
