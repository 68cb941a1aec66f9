// The result of writing one unit. The journal stores these, and workers send them to the driver.
#pragma once
#include <map>

#include "format/writer.h"
#include "kernel/arithmetic.h"

namespace tensorferry {

using Losses = std::map<std::size_t, Loss>;  // keyed by the tensor's index

struct UnitResult {
  UnitRecord record;
  Losses losses;
};

[[nodiscard]] std::string encode_results(const std::vector<UnitResult>& results);
// Throws Error if `text` is malformed.
[[nodiscard]] std::vector<UnitResult> decode_results(std::string_view text);

}  // namespace tensorferry
