#include "train/reconcile.h"

#include <algorithm>
#include <array>
#include <unordered_map>

#include "core/error.h"
#include "match/diagnosis.h"
#include "maxtext/paths.h"
#include "maxtext/state_paths.h"

namespace tensorferry {
namespace {

void pair_by(Path (*spell)(const Path&), const Tree& found, const Tree& wanted, std::vector<bool>& is_paired,
             Partners& partners) {
  std::unordered_map<std::string, std::array<std::vector<std::size_t>, 2>> by_name;
  for (std::size_t i = 0; i < found.size(); ++i) {
    if (!is_paired[i]) by_name[join(spell(found[i].path))][0].push_back(i);
  }
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    if (!partners[i]) by_name[join(spell(wanted[i].path))][1].push_back(i);
  }
  for (const auto& [name, sides] : by_name) {
    if (sides[0].size() != 1 || sides[1].size() != 1) continue;
    partners[sides[1].front()] = sides[0].front();
    is_paired[sides[0].front()] = true;
  }
}

// Training gathers these, so weights may come without any.
bool is_statistic(const Leaf& leaf) {
  return role_of(leaf) == Role::kQuantization || std::ranges::count(leaf.path, Key{"batch_stats"}) > 0;
}

void require_fit(const Tree& found, const Tree& wanted) {
  const Match result = match(found, wanted);
  if (result.ok()) return;
  const Error error(Error::Kind::kMismatch, diagnose(found, wanted, result).text());
  if (result.matched.empty() || !result.misshapen.empty()) throw error;
  throw advise(error, {}, "if that is meant, pass partial=True: what is absent then keeps its initial value");
}

}  // namespace

Partners pair_up(const Tree& found, const Tree& wanted) {
  Partners partners(wanted.size());
  std::vector<bool> is_paired(found.size());
  pair_by([](const Path& path) { return path; }, found, wanted, is_paired, partners);
  pair_by(bare_path, found, wanted, is_paired, partners);
  pair_by(common_path, found, wanted, is_paired, partners);
  return partners;
}

Partners reconcile(const Tree& found, const Tree& wanted, Leniency leniency, Ledger& ledger) {
  const std::vector<Part> found_parts = parts_of(found);
  const std::vector<Part> wanted_parts = parts_of(wanted);
  Partners partners = pair_up(found, wanted);
  const bool has_statistics = std::ranges::any_of(found, is_statistic);
  // What has to match, with partners under one path.
  Tree has;
  Tree needs;
  std::vector<bool> is_used(found.size());
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    std::optional<std::size_t>& partner = partners[i];
    if (leniency.weights_only && wanted_parts[i] != Part::kWeight) {
      partner.reset();
      // The step and the optimizer start afresh as a matter of course, but a copy of the weights may not.
      if (wanted_parts[i] == Part::kBeside && wanted[i].tensor && wanted[i].tensor.rank() > 0)
        ledger["beside the weights, and left as initialised"].push_back(join(wanted[i].path));
    } else if (partner) {
      is_used[*partner] = true;
      has.push_back({wanted[i].path, found[*partner].tensor});
      needs.push_back(wanted[i]);
    } else if (wanted_parts[i] == Part::kRandom) {
      ledger["RNG state that the checkpoint lacks, left at its default"].push_back(join(wanted[i].path));
    } else if (leniency.weights_only && is_statistic(wanted[i]) && !has_statistics) {
      ledger["statistics that the checkpoint lacks, left as initialised"].push_back(join(wanted[i].path));
    } else if (leniency.partial) {
      ledger["absent from the checkpoint, and left as initialised"].push_back(join(wanted[i].path));
    } else {
      needs.push_back(wanted[i]);
    }
  }
  const bool wants_training =
      !leniency.weights_only && std::ranges::count(wanted_parts, Part::kOptimizer) > 0;
  const bool may_skip = leniency.partial && !has.empty();
  for (std::size_t i = 0; i < found.size(); ++i) {
    if (is_used[i]) continue;
    const bool matters =
        found_parts[i] == Part::kWeight || (wants_training && found_parts[i] != Part::kRandom);
    if (matters && !may_skip) {
      has.push_back(found[i]);
    } else {
      ledger["in the checkpoint, and not restored"].push_back(join(found[i].path));
    }
  }
  // Where nothing fits at all, the diagnosis needs to see what was wanted.
  require_fit(has, needs.empty() ? wanted : needs);
  return partners;
}

}  // namespace tensorferry
