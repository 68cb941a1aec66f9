#include "train/restore.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "format/any/open.h"
#include "format/orbax/folders.h"
#include "format/orbax/optimizer_item.h"
#include "train/confirm.h"

namespace tensorferry {
namespace {

constexpr int kMostOpenings = 3;

// A step that is retired while it is opened fails in some way, and the next opening finds the run without it.
// So an error stands once it has come twice.
Checkpoint open_live(const Location& where, const Selection& selection) {
  std::string earlier;
  for (int opening = 1;; ++opening) {
    try {
      return open_checkpoint(where, selection);
    } catch (const Error& error) {
      if (error.kind() == Error::Kind::kCancelled || error.what() == earlier || opening == kMostOpenings)
        throw;
      earlier = error.what();
    }
  }
}

Location step_folder_of(const Checkpoint& checkpoint) {
  return checkpoint.item.empty() ? checkpoint.location : checkpoint.location.parent();
}

// `seen` is in the store of a checkpoint, which may answer from its listing at the time it was opened.
bool is_gone(const Location& seen, const std::shared_ptr<Store>& store) {
  const Location now{store, seen.path};
  return orbax::state_of(now) < orbax::StepState::kUnmarked;
}

}  // namespace

void restore_checkpoint(const std::string& url, const Selection& selection, bool follows, ProcessGroup& group,
                        const RestoreFunction& attempt) {
  for (int round = 1;; ++round) {
    Location where;
    Checkpoint checkpoint;
    const std::vector<std::string> steps = group.all_gather([&] {
      where = locate(url);
      checkpoint = open_live(where, selection);
      return checkpoint.step ? std::to_string(*checkpoint.step) : "";
    });
    const bool is_last = round == kMostRetirements;
    if (std::ranges::count(steps, steps.front()) != std::ssize(steps)) {
      if (is_last)
        throw invalid("the processes find different steps in {}: {}", where.shown(), listed(steps));
      continue;
    }
    try {
      return group.run_on_all([&] { attempt(checkpoint); });
    } catch (const std::exception& error) {
      if (!checkpoint.step || kind_of_failure(error) == Error::Kind::kCancelled) throw;
      const Location step = step_folder_of(checkpoint);
      const std::vector<std::string> gone =
          group.all_gather([&] { return is_gone(step, where.store) ? "1" : ""; });
      if (std::ranges::all_of(gone, &std::string::empty)) throw;
      const bool wants_newest = !selection.step && step.path.starts_with(where.path + "/");
      if (!follows || !wants_newest || is_last) throw step_removed(*checkpoint.step, step.parent());
    }
  }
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

Origin load_first(const Origins& origins, ProcessGroup& group,
                  const std::function<void(const Checkpoint&, Origin)>& attempt,
                  std::vector<std::string>& notes) {
  const auto resume = [&](const Checkpoint& checkpoint) { attempt(checkpoint, Origin::kRun); };
  if (origins.run != nullptr && origins.run->restore(std::nullopt, resume, notes)) return Origin::kRun;
  for (const auto& entry :
       {std::pair(Origin::kHuggingFace, origins.hugging_face), std::pair(Origin::kWeights, origins.weights),
        std::pair(Origin::kState, origins.state)}) {
    if (entry.second.empty()) continue;
    restore_checkpoint(entry.second, {}, true, group, [&](const Checkpoint& checkpoint) {
      if (entry.first == Origin::kState && checkpoint.format != Checkpoint::Format::kOrbax &&
          !origins.has_conversion) {
        throw advise(
            invalid("{} is safetensors, whose flat names do not say where a training state keeps each tensor",
                    checkpoint.location.shown()),
            {},
            "pass conversion_fn, a function from a dict of its tensors to the nested state; or, for a "
            "Hugging Face model, pass it as hf_path");
      }
      attempt(entry.first == Origin::kState ? orbax::with_optimizer_item(checkpoint) : checkpoint,
              entry.first);
    });
    return entry.first;
  }
  return Origin::kNothing;
}

}  // namespace tensorferry
