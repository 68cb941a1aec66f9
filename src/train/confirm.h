// Confirms a result by reading again. A store may give one wrong answer, and a live run changes while it is
// read, so no lasting decision rests on a single answer.
#pragma once
#include <functional>

#include "train/tier.h"

namespace tensorferry {

// A reader gives up after retention has removed this many steps in a row while it was reading them.
inline constexpr int kMostRetirements = 16;

// Calls `read`, and retries once if it finds damage. Returns the error if the retry finds damage too. Each
// call must reopen what it reads. Other errors pass through.
[[nodiscard]] std::optional<Error> confirmed_damage(const std::function<void()>& read);

// Returns the numbers of tier.steps(), which it lists again while the folder has a name that may be a newer
// step. So the result is not empty for a run that replaces its only step meanwhile.
[[nodiscard]] std::set<std::int64_t> confirmed_steps(const Tier& tier);

// Returns a text that changes when a file below `folder` does. It is empty for an absent folder.
[[nodiscard]] std::string version_of_files(const Location& folder);

// Returns the error for a reader whose step was removed while it was reading.
[[nodiscard]] Error step_removed(std::int64_t step, const Location& run);

}  // namespace tensorferry
