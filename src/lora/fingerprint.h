// Checks a base model against the sums that a training run recorded, one for each kind of weight.
// python/tensorferry/_fingerprint.py computes the same sums on devices, and docs/formats.md defines them.
#pragma once

#include <set>

#include "core/tree.h"
#include "core/value.h"
#include "lora/arrays.h"
#include "tensorferry/options.h"

namespace tensorferry::lora {

// Says how one stored array counts towards the ordered sums.
struct SumTerms {
  std::string kind;
  Place place{};                           // its layer axes
  std::vector<std::uint32_t> multipliers;  // one for each layer in it
};

// Returns the terms of each leaf of `weights`, of which only the paths and the shapes are used.
[[nodiscard]] std::vector<SumTerms> sum_terms(Tree weights);

struct BaseCheck {
  std::set<std::string> adapted;  // the kinds that the adapter changes
  std::set<std::string> skipped;  // the flat paths whose kinds cannot be compared
  bool reads_little = false;      // only the norms are read
  bool is_maxtexts = true;        // the paths are those of MaxText's flat form
};

// Returns the kinds of `flat` whose sums differ from those of the record `base`.
[[nodiscard]] std::vector<std::string> differing_kinds(const Tree& flat, const Value& base,
                                                       const BaseCheck& check, Resources resources);

}  // namespace tensorferry::lora
