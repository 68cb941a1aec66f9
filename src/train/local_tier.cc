#include "train/local_tier.h"

#include "core/error.h"
#include "core/text.h"
#include "train/confirm.h"
#include "train/save.h"

namespace tensorferry {
namespace {

constexpr std::string_view kProcessPrefix = "process-";
constexpr std::int64_t kMaxOwnerBytes = 64 * kKiB;

// Returns the name in `outer` that leads to `inner`, or an empty string if `inner` lies elsewhere.
std::string name_towards(const Location& inner, const Location& outer) {
  const std::string prefix = outer.path.ends_with('/') ? outer.path : outer.path + "/";
  return inner.path.starts_with(prefix) ? split(inner.path.substr(prefix.size()), '/').front() : "";
}

const Location& apart_from(const Location& local, const Location& run) {
  if (local.path == run.path) throw invalid("the local and the persistent folder are both {}", local.shown());
  const std::string in_run = name_towards(local, run);
  const std::string in_local = name_towards(run, local);
  // Readers look for a run's steps in `checkpoints`, where MaxText has them.
  if (parse_index(in_run) || in_run == "checkpoints") {
    throw advise(invalid("the local folder {} would be taken for steps of {}", local.shown(), run.shown()),
                 {}, "give it another name, or put it beside the run's folder");
  }
  if (parse_index(in_local) || in_local.starts_with(kProcessPrefix)) {
    throw advise(invalid("the run's folder {} would be taken for steps of the local folder {}", run.shown(),
                         local.shown()),
                 {}, "put the local folder beside it");
  }
  return local;
}

std::string value_in(const Checkpoint& checkpoint, const char* key) {
  const auto found = checkpoint.provenance.find(key);
  return found == checkpoint.provenance.end() ? "" : found->second;
}

}  // namespace

std::string save_id_of(const Checkpoint& checkpoint) { return value_in(checkpoint, kSaveId); }

LocalTier::LocalTier(const Location& folder, Tier run, const ProcessGroup& group)
    : folder_(apart_from(folder, run.folder())),
      run_(std::move(run)),
      own_(group.size() == 1 ? folder : folder / fmt::format("{}{}", kProcessPrefix, group.rank())) {}

Error LocalTier::taken(const std::string& what, const std::string& owner) const {
  return advise(invalid("{} of the run in {}, not of {}", what, printable(owner), run_.folder().shown()),
                "another job uses the same local folder, or an earlier one did.",
                "give each run a local folder of its own, or empty this one");
}

bool LocalTier::is_claimed() const {
  const Location file = folder_ / kOwnerFile;
  if (!file.is_file()) return false;
  std::string owner = file.read(kMaxOwnerBytes);
  // The file is empty until the claim is made.
  if (owner.empty()) return false;
  if (owner.ends_with('\n')) owner.pop_back();
  if (owner != run_.folder().path) throw taken(folder_.shown() + " is the local folder", owner);
  return true;
}

void LocalTier::require_no_other_owner() const { std::ignore = is_claimed(); }

void LocalTier::claim() const {
  if (is_claimed()) return;
  require_only_steps_of_run();
  if (folder_.store->compare_and_swap((folder_ / kOwnerFile).path, std::nullopt, run_.folder().path + "\n"))
    return;
  if (!is_claimed()) throw invalid("cannot claim {}: its {} is not a file", folder_.shown(), kOwnerFile);
}

bool LocalTier::is_of_run(const Checkpoint& piece) const {
  return value_in(piece, kRunFolder) == run_.folder().path;
}

void LocalTier::require_of_run(const Checkpoint& piece) const {
  if (value_in(piece, kRunFolder).empty()) {
    throw advise(
        invalid("{} was not saved as a local step of {}", piece.location.shown(), run_.folder().shown()),
        "the local folder is another run's directory, whose steps would be retired and not copied.",
        "give the run an empty local folder");
  }
  if (!is_of_run(piece)) throw taken(piece.location.shown() + " is a step", value_in(piece, kRunFolder));
}

// A run that was moved is recognised by a save that both of its tiers hold.
void LocalTier::require_only_steps_of_run() const {
  std::set<std::string> former_names;
  const std::set<std::int64_t> all = steps();
  for (auto step = all.rbegin(); step != all.rend(); ++step) {
    std::vector<std::string> damage;
    const std::optional<Checkpoint> piece = open(*step, damage);
    if (!piece || is_of_run(*piece)) continue;
    const std::string name = value_in(*piece, kRunFolder);
    const bool is_twin = !save_id_of(*piece).empty() && run_.has(*step) &&
                         save_id_of(open_step(run_.place_of(*step), piece->item)) == save_id_of(*piece);
    if (is_twin && !name.empty()) former_names.insert(name);
    if (!is_twin && !former_names.contains(name)) require_of_run(*piece);
  }
}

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
  for (const Tier& tier : tiers()) steps.merge(confirmed_steps(tier));
  return steps;
}

std::optional<Checkpoint> LocalTier::open(std::int64_t step, std::vector<std::string>& notes) const {
  std::optional<Checkpoint> newest;
  std::vector<Location> pieces;
  for (const Tier& tier : tiers()) {
    const Location place = tier.place_of(step);
    if (!tier.has(step)) continue;
    Checkpoint piece;
    if (const std::optional<Error> damage = confirmed_damage([&] { piece = open_step(place, ""); })) {
      notes.push_back(fmt::format("a local copy of step {} is damaged: {}", step, first_line(*damage)));
    } else if (!newest || save_id_of(piece) > save_id_of(*newest)) {
      pieces = {place};
      newest = std::move(piece);
    } else if (save_id_of(piece) == save_id_of(*newest)) {
      pieces.push_back(place);
    }
  }
  if (pieces.size() > 1) return open_step(pieces.front(), "", {pieces.begin() + 1, pieces.end()});
  return newest;
}

void LocalTier::retire(std::int64_t durable, const Retention& retention, const std::set<std::int64_t>& spared,
                       std::optional<std::int64_t> in_use) const {
  std::set<std::int64_t> dropped = dropped_by(retention, steps(), durable, spared);
  if (in_use) dropped.erase(*in_use);
  const auto choose = [&](const std::set<std::int64_t>& /*finished*/) { return dropped; };
  own_.retire(durable, choose);
  // A folder that lacks the new step has no process. The first of those that have one clears it.
  std::vector<Tier> all = tiers();
  const auto is_live = [&](const Tier& tier) { return tier.has(durable); };
  const auto first = std::ranges::find_if(all, is_live);
  if (first == all.end() || first->folder().path != own_.folder().path) return;
  std::erase_if(all, is_live);
  for (const Tier& left : all) {
    left.retire(durable, choose);
    if (left.folder().path != folder_.path) folder_.store->remove_empty(left.folder().path);
  }
}

}  // namespace tensorferry
