// Orbax's folders: a run holds steps, a step holds items, and an item holds one tree.
#pragma once
#include "format/checkpoint.h"

namespace tensorferry::orbax {

// The number in a name such as 10, step_10 or checkpoint_10.
[[nodiscard]] std::optional<std::int64_t> step_number(std::string_view name);

[[nodiscard]] bool is_item(const Location& folder);
// An item that is a step by itself counts too.
[[nodiscard]] bool is_step(const Location& folder);

// Only a store without rename needs one.
[[nodiscard]] bool lacks_marker(const Location& folder);

struct Found {
  Location item;
  Location step_folder;  // the item itself, where they are one folder
  std::optional<std::int64_t> step;
  std::vector<std::string> notes;
};

// What to do with a checkpoint in a bucket that has no commit marker, and no sign of an interrupted save
// either.
enum class Unmarked : std::uint8_t { kRefuse, kOpen };

// Nothing if `folder` is no run, step or item. Throws Error that lists the choices if there is a real one.
[[nodiscard]] std::optional<Found> find_item(const Location& folder, const Selection& selection,
                                             Unmarked unmarked = Unmarked::kRefuse);

}  // namespace tensorferry::orbax
