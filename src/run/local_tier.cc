#include "run/local_tier.h"

#include "core/error.h"

namespace tensorferry {
namespace {

constexpr std::string_view kProcessPrefix = "process-";

}  // namespace

LocalTier::LocalTier(const Location& folder, const Peers& peers)
    : folder_(folder),
      own_(peers.size() == 1 ? folder : folder / fmt::format("{}{}", kProcessPrefix, peers.rank())) {}

std::vector<Tier> LocalTier::tiers() const {
  std::vector<Tier> tiers{Tier(folder_)};
  if (!folder_.stat()) return tiers;
  for (const Entry& entry : folder_.list()) {
    if (entry.is_folder && entry.name.starts_with(kProcessPrefix)) tiers.emplace_back(folder_ / entry.name);
  }
  return tiers;
}

std::set<std::int64_t> LocalTier::steps() const {
  std::set<std::int64_t> steps;
  for (const Tier& tier : tiers()) {
    for (const auto& [step, place] : tier.steps()) steps.insert(step);
  }
  return steps;
}

std::optional<Checkpoint> LocalTier::open(std::int64_t step, std::vector<std::string>& notes) const {
  std::optional<Checkpoint> newest;
  std::vector<Location> pieces;
  for (const Tier& tier : tiers()) {
    const Location place = tier.place_of(step);
    if (!place.is_folder()) continue;
    try {
      Checkpoint piece = open_step(place, "");
      const std::string& id = piece.provenance[kSaveId];
      if (!newest || id > newest->provenance.at(kSaveId)) {
        pieces = {place};
        newest = std::move(piece);
      } else if (id == newest->provenance.at(kSaveId)) {
        pieces.push_back(place);
      }
    } catch (const Error& error) {
      if (error.kind() != Error::Kind::kDamaged) throw;
      notes.push_back(fmt::format("a local copy of step {} is damaged: {}", step, first_line(error)));
    }
  }
  if (pieces.size() > 1) return open_step(pieces.front(), "", {pieces.begin() + 1, pieces.end()});
  return newest;
}

}  // namespace tensorferry
