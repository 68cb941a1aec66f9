// Checks a base model against the checksums that a training run recorded, one for each kind of weight.
#pragma once
#include <set>

#include "core/tree.h"
#include "core/value.h"
#include "tensorferry/options.h"

namespace tensorferry::lora {

// Returns the kinds whose checksums differ. Reading all of `weights` would double a merge's time, so this
// reads only the norms, which tell most models apart, and the smallest `adapted` kind, which reveals an
// earlier merge.
[[nodiscard]] std::vector<std::string> differing_kinds(const Tree& weights, const Value& sums,
                                                       const std::set<std::string>& adapted,
                                                       Resources resources);

}  // namespace tensorferry::lora
