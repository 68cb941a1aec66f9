// A folder of steps.
#pragma once

#include <map>
#include <set>

#include "core/stopwatch.h"
#include "format/checkpoint.h"

namespace tensorferry {

struct Retention {
  std::int64_t newest = 0;  // how many steps to keep; 0 keeps all
  std::int64_t period = 0;  // multiples of this are kept as well
};

// Returns those of `steps` that `retention` drops once `durable` is committed. Steps in `spared` are neither
// dropped nor counted.
[[nodiscard]] std::set<std::int64_t> dropped_by(const Retention& retention,
                                                const std::set<std::int64_t>& steps, std::int64_t durable,
                                                const std::set<std::int64_t>& spared);

struct RemovedStep {
  Location place;
  std::set<std::string> data_files;  // their names have the save's id, so no other save has such a file
  Stopwatch since;
};

class Tier {
 public:
  // Only the folders with the run's current step prefix count as steps (format/orbax/steps.h).
  explicit Tier(Location folder);
  // Makes the Tier that another process has, from its naming(), without listing the folder.
  Tier(Location folder, const std::string& naming);

  [[nodiscard]] std::string naming() const;

  [[nodiscard]] const Location& folder() const { return folder_; }
  // Returns the committed steps.
  [[nodiscard]] std::map<std::int64_t, Location> steps() const;
  [[nodiscard]] bool has(std::int64_t step) const;
  // Returns the names of what interrupted saves and removals of this run have left.
  [[nodiscard]] std::vector<std::string> leftovers() const;
  // Returns the names of the checkpoints that look like steps but are not.
  [[nodiscard]] const std::vector<std::string>& bystanders() const { return bystanders_; }
  // Returns where `step` is, or would be if it were named like the others.
  [[nodiscard]] Location place_of(std::int64_t step) const;

  // Returns the files in the place of `step`, so that set_aside() can make sure that it moves the ones that
  // were checked.
  [[nodiscard]] std::vector<Entry> files_of(std::int64_t step) const;
  // Renames a damaged step, so that no reader takes it for a step and none of it is lost. It does nothing if
  // the step's files differ from `files`.
  void set_aside(std::int64_t step, const std::vector<Entry>& files) const;
  // Sets aside whatever is in the place of `step`, unless it is a committed step or an attempt at one.
  void set_aside_if_unmarked(std::int64_t step) const;

  // Removes the step's own files or, if the step is a symbolic link, only the link.
  void remove(std::int64_t step) const;
  // Returns dropped_by() for steps of this tier.
  [[nodiscard]] std::set<std::int64_t> dropped(const Retention& retention,
                                               const std::set<std::int64_t>& steps, std::int64_t durable,
                                               std::set<std::int64_t> spared) const;
  // Removes the leftovers up to the step `durable`, and those of the finished steps that `choose` returns.
  // The steps `left_out` are not even looked at. Returns the steps that it has removed.
  std::vector<RemovedStep> retire(
      std::int64_t durable,
      const std::function<std::set<std::int64_t>(const std::set<std::int64_t>& finished)>& choose,
      const std::set<std::int64_t>& left_out = {}) const;
  // Removes the data files of `steps` that have come back. A write that was sent twice may reach a bucket
  // late.
  void remove_again(std::span<const RemovedStep> steps) const;

 private:
  Location folder_;
  std::string prefix_;
  std::vector<std::string> bystanders_;
  std::optional<std::int64_t> possible_copy_;  // a step that may be a copy of another run's
};

// Throws Error unless the item `found` can stand for `wanted`. The usual names of the item with the weights
// can, since that name may change in the course of a run.
void require_item(const Location& step, const std::string& found, const std::string& wanted);

// Also throws Error::Kind::kDamaged if too little of the step is left to identify it.
[[nodiscard]] Checkpoint open_step(const Location& step, const std::string& item,
                                   const std::vector<Location>& more = {});

}  // namespace tensorferry
