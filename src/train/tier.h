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
  // Only the folders with the prefix that its steps have now are steps (format/orbax/steps.h).
  explicit Tier(Location folder);

  [[nodiscard]] const Location& folder() const { return folder_; }
  // Returns the committed steps.
  [[nodiscard]] std::map<std::int64_t, Location> steps() const;
  [[nodiscard]] bool has(std::int64_t step) const;
  // Returns the names of what interrupted saves and removals of this run have left.
  [[nodiscard]] std::vector<std::string> leftovers() const;
  // Returns the names of the checkpoints that look like steps and are none.
  [[nodiscard]] const std::vector<std::string>& bystanders() const { return bystanders_; }
  // Returns where `step` is, or would be if it were named like the others.
  [[nodiscard]] Location place_of(std::int64_t step) const;

  // Returns the files in the place of `step`, for set_aside() to make sure that it moves the ones that were
  // judged.
  [[nodiscard]] std::vector<Entry> files_of(std::int64_t step) const;
  // Renames a damaged step, so that no tool takes it for one and nothing of it is lost. It does nothing if
  // the step no longer has those `files`.
  void set_aside(std::int64_t step, const std::vector<Entry>& files) const;
  // Does that to whatever is in the place of `step`, unless it is a finished step or an attempt at one.
  void set_aside_if_unmarked(std::int64_t step) const;

  // Removes the files that the step consists of, or the link that it is.
  void remove(std::int64_t step) const;
  // Removes what `durable` makes needless: older steps, and their leftovers. Steps in `spared` are neither
  // removed nor counted, and `in_use` is counted but stays.
  void retire(std::int64_t durable, const Retention& retention, const std::set<std::int64_t>& spared,
              std::optional<std::int64_t> in_use = {}) const;

 private:
  Location folder_;
  std::string prefix_;
  std::vector<std::string> bystanders_;
  std::optional<std::int64_t> doubtful_;  // a step that may be a copy of another run's
};

// Throws Error unless the item `found` can stand for `wanted`. The usual names of the item with the weights
// can, since that name may change in the course of a run.
void require_item(const Location& step, const std::string& found, const std::string& wanted);

// Throws Error::Kind::kDamaged also for a step of which too little is left to tell what it was.
[[nodiscard]] Checkpoint open_step(const Location& step, const std::string& item,
                                   const std::vector<Location>& more = {});

}  // namespace tensorferry
