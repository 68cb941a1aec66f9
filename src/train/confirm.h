// Second reads. A store may give one wrong answer, and a live run changes while it is read, so nothing that
// lasts is decided on a single answer.
#pragma once
#include <functional>

#include "train/tier.h"

namespace tensorferry {

// How many steps in a row may be retired under a reader before it gives up.
inline constexpr int kMostRetirements = 16;

// Calls `read`, and once more if it meets damage. Returns the damage if it meets that again. Each call has to
// open what it reads anew. Other errors pass through.
[[nodiscard]] std::optional<Error> confirmed_damage(const std::function<void()>& read);

// Returns the numbers of tier.steps(), which it lists again while the folder has a name that may be a newer
// step. So the result is not empty for a run that replaces its only step meanwhile.
[[nodiscard]] std::set<std::int64_t> confirmed_steps(const Tier& tier);

// Returns a text that changes when a file below `folder` does. It is empty for an absent folder.
[[nodiscard]] std::string version_of_files(const Location& folder);

// The error for a reader whose step was retired under it.
[[nodiscard]] Error step_removed(std::int64_t step, const Location& run);

}  // namespace tensorferry
