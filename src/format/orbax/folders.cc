#include "format/orbax/folders.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "format/orbax/tree_metadata.h"
#include "store/staging.h"

namespace tensorferry::orbax {
namespace {

using Names = std::vector<std::string>;

Names trees_of(const Location& step) {
  Names trees;
  for (const Item& item : list_items(step)) {
    if (item.is_tree) trees.push_back(item.name);
  }
  return trees;
}

std::string choose_item(const Location& step, const Names& items, const Selection& selection) {
  const std::string& wanted = selection.item;
  if (items.empty())
    throw advise(damaged("the step {} holds no tree", step.shown()), "it was only partly copied or deleted.");
  if (!wanted.empty()) {
    if (std::ranges::count(items, wanted) > 0) return wanted;
    if (declared_items(step).value_or(std::set<std::string>()).contains(wanted))
      require_not_lost(step, wanted);
    throw invalid("{} has no item {}, only: {}", step.shown(), printable(wanted), listed(items));
  }
  Names main = items;
  Names not_side = items;
  std::erase_if(main, std::not_fn(is_main_item_name));
  std::erase_if(not_side, is_side_item_name);
  // A step that has lost the item with its weights must not pass for its optimizer's, or for an average's.
  if (main.empty()) {
    for (const std::string& name : declared_items(step).value_or(std::set<std::string>())) {
      if (is_main_item_name(name)) require_not_lost(step, name);
    }
  }
  for (const Names& candidates : {items, not_side, main}) {
    if (candidates.size() == 1) return candidates.front();
  }
  if (selection.any_item) return items.front();
  throw advise(invalid("{} has several items: {}", step.shown(), listed(items)), {},
               "choose one with --item NAME, or give its path");
}

Error unfinished_error(const Error& error) {
  return advise(error, "a save was interrupted, or is still running.");
}

Error unmarked_error(const Location& folder) {
  const bool is_disk = folder.store->traits().renames;
  return advise(
      invalid("{} looks unfinished: it has no {}, {}", folder.shown(), kCommitMarker,
              is_disk ? "and its metadata has no time of commit"
                      : "which is what marks a finished checkpoint in a bucket"),
      is_disk
          ? "a save was interrupted, or is still running."
          : "a save was interrupted or is still running, or the checkpoint was copied from a disk, where it "
            "needs no marker.",
      fmt::format(
          "read all of it, which changes nothing:\n  tensorferry check {}\nIf it is whole, put an empty "
          "{} into the step's folder and into each item's",
          shell_word(folder.shown()), kCommitMarker));
}

// Returns the wanted or the newest step, or nullopt if `run` has no steps.
std::optional<Location> choose_step(const Location& run, const std::optional<std::int64_t>& wanted,
                                    Unmarked policy, Names& notes) {
  Steps steps = list_steps(run);
  if (wanted) std::erase_if(steps.unmarked, [&](const auto& step) { return step.first != *wanted; });
  if (!steps.unmarked.empty() && (wanted ? !steps.finished.contains(*wanted) : steps.finished.empty())) {
    if (policy == Unmarked::kOpen) return steps.unmarked.rbegin()->second;
    throw unmarked_error(steps.unmarked.rbegin()->second);
  }
  if (steps.finished.empty()) {
    if (steps.unfinished.empty()) return std::nullopt;
    throw unfinished_error(
        invalid("{} has only unfinished steps: {}", run.shown(), listed(steps.unfinished)));
  }
  if (!steps.unfinished.empty()) notes.push_back("passed over as unfinished: " + listed(steps.unfinished));
  if (!steps.others.empty()) notes.push_back("passed over as no steps of the run: " + listed(steps.others));
  const std::int64_t number = wanted.value_or(steps.finished.rbegin()->first);
  Names chosen;
  if (steps.finished.contains(number)) chosen.push_back(steps.finished.at(number).name());
  for (const std::string& name : steps.rivals) {
    // Under another prefix, a smaller number is not an older step.
    const bool has_other_prefix = name.substr(0, name.rfind('_') + 1) != steps.prefix;
    if (has_other_prefix && steps.prefix.empty() && steps.finished.contains(number)) {
      notes.push_back("passed over as no step of the run: " + printable(name));
    } else if (step_number(name) == number || (!wanted && has_other_prefix)) {
      chosen.push_back(name);
    }
  }
  if (chosen.empty()) {
    Names all;
    for (const auto& [each, place] : steps.finished) all.push_back(place.name());
    append(all, steps.rivals);
    throw invalid("{} has no step {}, only: {}", run.shown(), number, listed(all, 20));
  }
  if (chosen.size() > 1) {
    throw advise(invalid("{} holds several checkpoints: {}", run.shown(), listed(chosen)), {},
                 "give the path of one");
  }
  return run / chosen.front();
}

// Orbax asks for the step's marker where it looks for steps, and for the item's where it is given one. Its v0
// API writes both, and its v1 API only the step's. Either is enough.
void require_finished(Found& found, Unmarked unmarked) {
  const StepState state = state_of(found.step_folder);
  if (state == StepState::kInterrupted ||
      found.item.resolved().path.find(kUnfinishedSuffix) != std::string::npos)
    throw unfinished_error(invalid("{} is unfinished", found.item.shown()));
  if (state != StepState::kUnmarked || (found.item / kCommitMarker).is_file()) return;
  if (unmarked == Unmarked::kRefuse) throw unmarked_error(found.item);
  found.notes.push_back(fmt::format(
      "it has no {0}, so other commands take it for unfinished. If it is whole, put an empty {0} into {1}",
      kCommitMarker,
      found.item.path == found.step_folder.path ? found.item.shown()
                                                : found.step_folder.shown() + " and " + found.item.shown()));
}

}  // namespace

void require_not_lost(const Location& step, const std::string& item) {
  // Orbax's handler of JSON writes this file.
  if (is_item(step / item) || (step / item / "metadata").is_file()) return;
  throw advise(damaged("the step {} has lost the tree of its item {}: there is no {}", step.shown(),
                       printable(item), kTreeFile),
               "it was only partly copied or deleted.");
}

Location run_in(const Location& folder) {
  const Location inner = folder / "checkpoints";
  if (!inner.is_folder()) return folder;
  const auto is_numbered = [](const Entry& entry) { return entry.is_folder && step_number(entry.name); };
  return std::ranges::any_of(inner.list(), is_numbered) || list_steps(folder).finished.empty() ? inner
                                                                                               : folder;
}

Location step_of(const Location& item) {
  const Location own = item.resolved();
  const bool is_in_a_step = !(own / kStepFile).is_file() && !step_number(own.name()) &&
                            (step_number(own.parent().name()) || (own.parent() / kStepFile).is_file());
  return is_in_a_step ? own.parent() : item;
}

std::optional<Found> find_item(const Location& folder, const Selection& selection, Unmarked unmarked) {
  Found found{folder, folder};
  // Steps come before items: a checkpoint that lies beside them does not make their folder a step.
  if (!is_item(folder) && !(folder / kStepFile).is_file()) {
    if (const auto step = choose_step(run_in(folder), selection.step, unmarked, found.notes)) {
      found.item = found.step_folder = *step;
    } else if (std::ranges::all_of(trees_of(folder),
                                   [](const std::string& name) { return step_number(name).has_value(); })) {
      return std::nullopt;
    }
  }
  if (is_item(found.item)) {
    found.step_folder = step_of(found.item);
  } else {
    if (state_of(found.step_folder) == StepState::kInterrupted) require_finished(found, unmarked);
    found.item = found.step_folder / choose_item(found.step_folder, trees_of(found.step_folder), selection);
  }
  found.step = step_number(found.step_folder.name());
  if (!found.step) found.step = step_number(found.step_folder.resolved().name());
  require_finished(found, unmarked);
  if (selection.step && selection.step != found.step)
    throw invalid("{} is not step {}", found.item.shown(), *selection.step);
  if (!selection.item.empty() && selection.item != found.item.name() &&
      selection.item != found.item.resolved().name()) {
    throw invalid("{} has no item {}", found.item.shown(), printable(selection.item));
  }
  return found;
}

}  // namespace tensorferry::orbax
