// A process's fast local folder. Each step in it holds only the shards that the process had.
#pragma once
#include "core/process_group.h"
#include "train/tier.h"

namespace tensorferry {

// The file in a local folder that names the run which owns it. It is not hidden, so `rm -r *` frees the
// folder.
inline constexpr const char* kOwnerFile = "tensorferry-run.txt";

// Returns the id of the save that `checkpoint` is a copy or a piece of. It is empty if another tool saved it.
[[nodiscard]] std::string save_id_of(const Checkpoint& checkpoint);

class LocalTier {
 public:
  // Processes on one machine may be given the same folder, so in a multi-process job each uses its own
  // subfolder. Both folders must be resolved. Throws Error if one lies where the other keeps a step.
  LocalTier(const Location& folder, Tier run, const ProcessGroup& group);

  [[nodiscard]] const Tier& own() const { return own_; }

  // Throws Error if another run has claimed the folder.
  void require_no_other_owner() const;
  // Claims the folder for this run, if it has not yet. Throws Error if another run has claimed it or has
  // steps in it.
  void claim() const;
  // Returns whether `piece` was saved for this run.
  [[nodiscard]] bool is_of_run(const Checkpoint& piece) const;
  // Throws Error unless is_of_run(piece).
  void require_of_run(const Checkpoint& piece) const;

  // Ranks may be reassigned at a restart, so these look at what any process left on this machine.
  [[nodiscard]] std::set<std::int64_t> steps() const;
  // Returns the readable pieces of the newest save of `step` as one checkpoint, which may lack chunks, or
  // nullopt.
  [[nodiscard]] std::optional<Checkpoint> open(std::int64_t step, std::vector<std::string>& notes) const;

  // Applies `retention` once all processes have committed `durable`, also to the folders of ranks that have
  // left this machine. Steps in `spared` are neither removed nor counted, and `in_use` is counted but stays.
  void retire(std::int64_t durable, const Retention& retention, const std::set<std::int64_t>& spared,
              std::optional<std::int64_t> in_use) const;

 private:
  [[nodiscard]] std::vector<Tier> tiers() const;
  [[nodiscard]] bool is_claimed() const;  // by this run; throws Error if another run has claimed it
  void require_only_steps_of_run() const;
  [[nodiscard]] Error taken(const std::string& what, const std::string& owner) const;

  Location folder_;
  Tier run_;
  Tier own_;
};

}  // namespace tensorferry
