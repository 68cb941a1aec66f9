// What is known of a unit once it is written. The journal keeps receipts, and workers send them.
#pragma once
#include <map>

#include "format/writer.h"
#include "kernel/arithmetic.h"

namespace tensorferry {

using Losses = std::map<std::size_t, Loss>;  // by tensor

struct Receipt {
  UnitRecord record;
  Losses losses;
};

[[nodiscard]] std::string encode_receipts(const std::vector<Receipt>& receipts);
// Throws Error if `text` is malformed.
[[nodiscard]] std::vector<Receipt> decode_receipts(std::string_view text);

}  // namespace tensorferry
