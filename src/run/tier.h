// A folder of steps.
#pragma once
#include <map>
#include <set>

#include "format/checkpoint.h"

namespace tensorferry {

struct Retention {
  std::int64_t newest = 0;  // how many steps to keep; 0 keeps all
  std::int64_t period = 0;  // steps that this divides are kept besides
};

class Tier {
 public:
  // Only the folders with the prefix that its steps have now are steps. `best_100` never is one.
  explicit Tier(Location folder);
  [[nodiscard]] const Location& folder() const { return folder_; }

  // The committed steps.
  [[nodiscard]] std::map<std::int64_t, Location> steps() const;
  [[nodiscard]] bool has(std::int64_t step) const;
  // What interrupted saves and removals have left.
  [[nodiscard]] std::vector<std::string> leftovers() const;
  // Where `step` is, or would be if it were named like the others.
  [[nodiscard]] Location place_of(std::int64_t step) const;

  // Renames a damaged step, so that no tool takes it for one and nothing of it is lost.
  void set_aside(std::int64_t step) const;

  // Does that to a folder in a bucket that is in the place of `step`, has no marker, and may not be ours.
  void set_aside_if_unmarked(std::int64_t step) const;

  // Removes, each at one stroke or with its marker first, what `durable` makes needless: older steps, and
  // leftovers that nobody is writing. Steps in `spared` are neither removed nor counted, and
  // `in_use` is counted but stays.
  void retire(std::int64_t durable, const Retention& retention, const std::set<std::int64_t>& spared,
              std::optional<std::int64_t> in_use = {}) const;

 private:
  Location folder_;
  std::string prefix_;
};

// Throws Error::Kind::kDamaged also for a step of which too little is left to tell what it was.
[[nodiscard]] Checkpoint open_step(const Location& step, const std::string& item,
                                   const std::vector<Location>& more = {});

}  // namespace tensorferry
