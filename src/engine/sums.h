// Adds up the bit patterns of tensors as bfloat16, for the fingerprints that docs/formats.md defines.
#pragma once
#include <map>
#include <optional>

#include "core/tensor.h"
#include "tensorferry/options.h"

namespace tensorferry {

// A tensor of wide floats, and the sum that it counts towards.
struct Summand {
  Tensor tensor;
  std::string sum;
  // Without a multiplier, its values count regardless of their position.
  std::optional<std::uint32_t> multiplier;
};

[[nodiscard]] std::map<std::string, std::uint32_t> add_up(std::vector<Summand> summands, Resources resources);

}  // namespace tensorferry
