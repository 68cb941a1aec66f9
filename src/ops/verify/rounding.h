// Estimates the rounding by which a correct checkpoint may differ from a correct reference.
#pragma once
#include "forward/loaded_network.h"

namespace tensorferry {

// Returns the largest relative error of rounding to `dtype`, or 0 for float32.
[[nodiscard]] float rounding_error(DType dtype);

// Says which tokens matched exactly in a first run. Rounding affects every token, so one match rules it out.
enum class Exact : std::uint8_t {
  kNothing,
  kUnfolded,  // a first token, which does not depend on its query: only folded weights may be rounded
  kAll,       // a later token
};

// `other` is the checkpoint that gave the reference, or null for recorded logits of that `precision`.
[[nodiscard]] Noise possible_rounding(const LoadedNetwork& loaded, const LoadedNetwork* other,
                                      DType precision, Exact exact);

// Returns a phrase such as "36 weights rounded to bfloat16".
[[nodiscard]] std::string describe(const Noise& noise);

}  // namespace tensorferry
