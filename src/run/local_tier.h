// A process's fast local folder. Each step in it holds only the shards that the process had.
#pragma once
#include "core/peers.h"
#include "run/tier.h"

namespace tensorferry {

class LocalTier {
 public:
  // Processes that share a machine may be given one folder, so with several each has its own below it.
  LocalTier(const Location& folder, const Peers& peers);

  [[nodiscard]] const Tier& own() const { return own_; }

  // Ranks may be dealt anew at a restart, so these look at what any process left on this machine.
  [[nodiscard]] std::set<std::int64_t> steps() const;
  // The readable pieces of the newest save of `step`, as one checkpoint with chunks missing, or nothing.
  [[nodiscard]] std::optional<Checkpoint> open(std::int64_t step, std::vector<std::string>& notes) const;

 private:
  [[nodiscard]] std::vector<Tier> tiers() const;

  Location folder_;
  Tier own_;
};

}  // namespace tensorferry
