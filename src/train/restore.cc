#include "train/restore.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "format/any/open.h"
#include "format/file_names.h"
#include "format/orbax/folders.h"
#include "format/orbax/reader.h"
#include "format/tensorstore/reader.h"
#include "train/confirm.h"
#include "weights/load.h"

namespace tensorferry {
namespace {

using Optimizer = RestoreSource::Optimizer;

constexpr int kMostOpenings = 3;

// Opening a step that retention is removing can fail in any way, and the next attempt finds the run without
// it. So an error is thrown only once it has occurred twice.
Checkpoint open_live(const Location& where, const Selection& selection) {
  std::string earlier;
  for (int opening = 1;; ++opening) {
    try {
      return open_to_restore(where, selection);
    } catch (const Error& error) {
      if (error.kind() == Error::Kind::kCancelled || error.what() == earlier || opening == kMostOpenings)
        throw;
      earlier = error.what();
    }
  }
}

void restore_newest(const RestoreSource& source, ProcessGroup& group, const RestoreFunction& restore) {
  for (int round = 1;; ++round) {
    Location where;
    Checkpoint checkpoint;
    // Only the first process looks for the Hub's commit and for the step, and tells the others the way there
    // from `where`.
    const std::string found = group.broadcast([&] {
      where = locate(source.url);
      checkpoint = open_live(where, source.selection);
      const std::string& step = checkpoint.step_folder.path;
      const bool is_in_run = checkpoint.step && step.starts_with(where.path + "/");
      return where.store->commit_id() + ":" + (is_in_run ? step.substr(where.path.size() + 1) : "");
    });
    const std::string commit_id = found.substr(0, found.find(':'));
    const std::string way = found.substr(commit_id.size() + 1);
    const bool is_last = round == kMostRetirements;
    const auto open_and_restore = [&] {
      if (group.rank() != 0) {
        where = locate(source.url);
        where.store->pin_to(commit_id);
        checkpoint = open_live(way.empty() ? where : where / way, source.selection);
      }
      require_indexed(checkpoint);
      const bool takes_all = source.optimizer == Optimizer::kAlways ||
                             (source.optimizer == Optimizer::kWithWholeStep && checkpoint.is_whole_step);
      if (takes_all && checkpoint.other_items.size() + checkpoint.lost_items.size() > 0) {
        restore(orbax::with_optimizer_item(checkpoint));
      } else {
        restore(checkpoint);
      }
      return checkpoint.step ? std::to_string(*checkpoint.step) : "";
    };
    const auto compare = [&](const std::vector<std::string>& steps) {
      if (std::ranges::count(steps, steps.front()) != std::ssize(steps))
        throw invalid("the processes find different steps in {}: {}", where.shown(), listed(steps));
      return ProcessGroup::Verdict();
    };
    try {
      group.decide(open_and_restore, compare);
      return;
    } catch (const std::exception& error) {
      if (as_error(error).kind() == Error::Kind::kCancelled) throw;
      const auto is_gone = [&] {
        if (group.rank() != 0 || !checkpoint.step || checkpoint.has_bare_arrays) return false;
        // The checkpoint's own store may answer from its listing at the time that it was opened.
        const Location step{where.store, checkpoint.step_folder.path};
        if (orbax::state_of(step) >= orbax::StepState::kUnmarked) return false;
        if (!source.may_choose || source.selection.step || way.empty() || is_last)
          throw step_removed(*checkpoint.step, step.parent());
        return true;
      };
      if (group.count(is_gone) == 0) throw;
    }
  }
}

}  // namespace

void restore_checkpoint(const RestoreSource& source, const std::shared_ptr<ProcessGroup>& group,
                        const RestoreFunction& restore, std::vector<std::string>& notes) try {
  restore_newest(source, *group, restore);
} catch (const Error& error) {
  const Location where = locate(source.url);
  if (error.kind() != Error::Kind::kDamaged || source.selection.step || !source.may_choose ||
      group->broadcast([&] { return is_run(where) ? "1" : ""; }).empty())
    throw;
  const std::string& item = source.selection.item;
  const auto restore_item = [&](Checkpoint step) {
    if (!item.empty() && step.item != item)
      throw invalid("{} has no item {}", step.step_folder.shown(), printable(item));
    if (!item.empty() && source.optimizer != Optimizer::kAlways)
      std::ignore = orbax::take_optimizer_item(step.tree, item);
    restore(step);
  };
  if (!Manager(orbax::run_in(where), {.item = item}, group, group).restore(std::nullopt, restore_item, notes))
    throw;
}

Checkpoint open_in_all(const std::string& url, ProcessGroup& group) {
  Checkpoint opened;
  restore_newest({.url = url, .optimizer = Optimizer::kNever, .may_choose = false}, group,
                 [&](const Checkpoint& checkpoint) { opened = checkpoint; });
  return opened;
}

bool is_run(const Location& where) {
  return where.is_folder() && !orbax::is_item(where) && !(where / orbax::kStepFile).is_file() &&
         (!orbax::list_steps(orbax::run_in(where)).finished.empty() ||
          tensorstore::is_run(where, where.list()));
}

std::vector<std::string> restore_notes(const Checkpoint& checkpoint) {
  std::vector<std::string> notes = checkpoint.notes;
  std::vector<std::string> items = checkpoint.other_items;
  const auto is_optimizer = [](const Leaf& leaf) {
    return !leaf.path.empty() && leaf.path.front().text == orbax::kOptimizerItem;
  };
  if (std::ranges::any_of(checkpoint.tree, is_optimizer)) std::erase(items, orbax::kOptimizerItem);
  if (!items.empty())
    notes.push_back("other items of this step, which are not restored: " + listed(items, items.size()));
  return notes;
}

std::vector<std::string> step_folders(const Location& run) {
  std::map<std::int64_t, std::string, std::greater<>> names;
  for (const Entry& entry : list_if_present(run)) {
    if (const std::optional<std::int64_t> step = parse_index(entry.name); step && entry.is_folder)
      names[*step] = entry.name;
  }
  if (names.empty()) {
    for (const auto& [step, place] : orbax::list_steps(run).finished) names[step] = place.name();
  }
  return mapped(names, [](const auto& step) { return step.second; });
}

}  // namespace tensorferry
