// Opens an Orbax item of any release.
//
// A run holds steps, a step holds items, and an item holds one tree. steps.h tells which folders are which,
// and find_item() (folders.h) resolves a path to one item. open_item() takes the leaves from _METADATA
// (tree_metadata.h) or from an old msgpack file (aggregate.h), and opens each array with zarr/, over ocdbt/
// or plain files. step.h covers the step's other files. writer.h writes all of these but the msgpack file.
#pragma once
#include "format/checkpoint.h"
#include "format/orbax/folders.h"

namespace tensorferry::orbax {

// Opens the item that `found` names. `others` are items with further chunks of the same save, as the
// processes of a job keep them in local folders. Call it through open_confirmed().
[[nodiscard]] Checkpoint open_item(const Found& found, const std::vector<Location>& others = {});

// Opens the tree in `item`, and looks at nothing of its step, not even whether that is finished,
// nor at Orbax's record of the shardings, which people edit to restore on other devices.
[[nodiscard]] Checkpoint open_tree(const Location& item);

// Opens the tree in another item of `checkpoint`'s step. Throws Error if that step has been replaced or
// removed since.
[[nodiscard]] Checkpoint open_other_item(const Checkpoint& checkpoint, const std::string& item);

// Returns the other item's tree with the item's name in front of every path.
[[nodiscard]] Tree tree_under_name(const Checkpoint& checkpoint, const std::string& item);

// Tunix keeps the optimizer in a second item of the step. In our tree, that item is the subtree under its
// name.
inline constexpr const char* kOptimizerItem = "optimizer_state";

[[nodiscard]] bool is_in_optimizer_item(const Leaf& leaf);

// Moves the optimizer's leaves out of `tree` and returns them, if `item` is the one that Tunix saves the
// optimizer beside.
[[nodiscard]] Tree take_optimizer_item(Tree& tree, const std::string& item);

// Returns `checkpoint` with the optimizer's leaves added, if its step has that item.
[[nodiscard]] Checkpoint with_optimizer_item(Checkpoint checkpoint);

}  // namespace tensorferry::orbax
