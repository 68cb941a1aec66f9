// What is known of a unit once it is written. The journal keeps results, and workers send them.
#pragma once
#include <map>

#include "format/writer.h"
#include "kernel/arithmetic.h"

namespace tensorferry {

using Losses = std::map<std::size_t, Loss>;  // by tensor

struct UnitResult {
  UnitRecord record;
  Losses losses;
};

[[nodiscard]] std::string encode_results(const std::vector<UnitResult>& results);
// Throws Error if `text` is malformed.
[[nodiscard]] std::vector<UnitResult> decode_results(std::string_view text);

}  // namespace tensorferry
