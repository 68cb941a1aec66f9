#include "train/reconcile.h"

#include <algorithm>

#include "core/error.h"
#include "match/diagnosis.h"
#include "maxtext/paths.h"

namespace tensorferry {
namespace {

// Training collects these statistics, so weights may come without any.
bool is_statistic(const Leaf& leaf) {
  return role_of(leaf) == Role::kQuantization || std::ranges::count(leaf.path, Key{"batch_stats"}) > 0;
}

}  // namespace

Match match_state(const Tree& found, const Tree& wanted) {
  return match(found, wanted, {unboxed, canonical_path});
}

Partners reconcile(const Tree& found, const Tree& wanted, const Leniency& leniency, Ledger& ledger) {
  const std::vector<Use> found_uses = classify(found);
  const std::vector<Use> wanted_uses = classify(wanted);
  Match pairs = match_state(found, wanted);
  const bool is_exact = pairs.ok() && !leniency.weights_only;
  append(pairs.matched, pairs.misshapen);
  Partners partners(wanted.size());
  for (const Match::Pair& pair : pairs.matched) partners[pair.expected] = pair.found;
  if (is_exact) return partners;
  const bool has_statistics = std::ranges::any_of(found, is_statistic);
  // These hold the leaves that must match, with each pair under one path.
  Tree has;
  Tree needs;
  std::vector<bool> is_used(found.size());
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    std::optional<std::size_t>& partner = partners[i];
    if (leniency.weights_only && !is_in_model(wanted_uses[i])) {
      partner.reset();
      // The step and the optimizer are expected to start afresh, but a copy of the weights deserves a note.
      if (wanted_uses[i] == Use::kOther && canonical_path(wanted[i].path) != Path{{"step"}})
        ledger.notable["beside the weights, and left as initialised"].push_back(join(wanted[i].path));
    } else if (partner) {
      is_used[*partner] = true;
      has.push_back({wanted[i].path, found[*partner].tensor});
      needs.push_back(wanted[i]);
    } else if (wanted_uses[i] == Use::kRandom) {
      ledger.routine["RNG state that the checkpoint lacks, left at its default"].push_back(
          join(wanted[i].path));
    } else if (leniency.weights_only && is_statistic(wanted[i]) && !has_statistics) {
      ledger.routine["statistics that the checkpoint lacks, left as initialised"].push_back(
          join(wanted[i].path));
    } else if (leniency.new_factors.contains(wanted[i].path)) {
      ledger.routine["LoRA factors, left as initialised"].push_back(join(wanted[i].path));
    } else if (leniency.partial) {
      ledger.notable["absent from the checkpoint, and left as initialised"].push_back(join(wanted[i].path));
    } else {
      needs.push_back(wanted[i]);
    }
  }
  const bool wants_training = !leniency.weights_only && std::ranges::count(wanted_uses, Use::kOptimizer) > 0;
  const bool may_skip = leniency.partial && !has.empty();
  for (std::size_t i = 0; i < found.size(); ++i) {
    if (is_used[i]) continue;
    const bool matters = is_in_model(found_uses[i]) || (wants_training && found_uses[i] != Use::kRandom);
    if (matters && !may_skip) {
      has.push_back(found[i]);
    } else {
      const char* note = leniency.weights_only && !matters
                             ? "beside the weights, which are all that this load reads"
                             : "in the checkpoint, and not restored";
      (matters ? ledger.notable : ledger.routine)[note].push_back(join(found[i].path));
    }
  }
  // Where nothing fits at all, the diagnosis needs to see what was wanted.
  if (needs.empty()) needs = wanted;
  const Match result = match(has, needs);
  if (result.ok()) return partners;
  const bool is_partial = !result.matched.empty() && result.misshapen.empty();
  throw advise(diagnose(has, needs, result).error(), {}, is_partial ? leniency.how_to_ask : "");
}

}  // namespace tensorferry
