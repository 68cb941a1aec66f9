// Holds a base against the sums that a training run recorded of its own, one for each kind of weight.
#pragma once
#include <set>

#include "core/tree.h"
#include "core/value.h"
#include "tensorferry/options.h"

namespace tensorferry::lora {

// Reading all of `weights` would double a merge's time. This reads the norms, which tell most models apart,
// and the smallest of the `adapted` kinds, which tells a base that has been merged into before.
[[nodiscard]] std::vector<std::string> differing_kinds(const Tree& weights, const Value& sums,
                                                       const std::set<std::string>& adapted,
                                                       Resources resources);

}  // namespace tensorferry::lora
