// Finds the item that a path means: a run holds steps, a step holds items, and an item holds one tree.
#pragma once

#include "format/checkpoint.h"
#include "format/orbax/steps.h"

namespace tensorferry::orbax {

struct Found {
  Location item;
  Location step_folder;  // the item itself, where they are one folder
  std::optional<std::int64_t> step;
  std::vector<std::string> notes;
  bool is_chosen = false;  // the caller wants this item, and not the entire step
};

// Says what to do with a checkpoint in the state StepState::kUnmarked.
enum class Unmarked : std::uint8_t { kRefuse, kOpen };

// Throws Error of the kind kDamaged if an item that the step was saved with is no longer there.
void require_not_lost(const Location& step, const std::string& item);

// Returns the folder that has the steps of `folder`. MaxText keeps them in `checkpoints`, beside its logs.
[[nodiscard]] Location run_in(const Location& folder);

// Returns the step that `item` belongs to, which may be the item itself.
[[nodiscard]] Location step_of(const Location& item);

// Returns the item to open, or nullopt if `folder` is not a run, a step or an item. Throws Error that lists
// the choices if it is ambiguous.
[[nodiscard]] std::optional<Found> find_item(const Location& folder, const Selection& selection,
                                             Unmarked unmarked = Unmarked::kRefuse);

}  // namespace tensorferry::orbax
