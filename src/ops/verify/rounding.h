// Which rounding may stand between a checkpoint and its reference, though neither has a fault.
#pragma once
#include "forward/loaded_network.h"

namespace tensorferry {

// The largest relative error of rounding to `dtype`; 0 for float32.
[[nodiscard]] float rounding_error(DType dtype);

// What a first run has shown. Rounding moves every token, so one that is exact rules it out.
enum class Exact : std::uint8_t {
  kNothing,
  kUnfolded,  // a first token, which no query moves: only folded weights may be rounded
  kAll,       // a later token
};

// `other` is the checkpoint that gave the reference, or null for recorded logits of that `precision`.
[[nodiscard]] Noise possible_rounding(const LoadedNetwork& loaded, const LoadedNetwork* other,
                                      DType precision, Exact exact);

// "36 weights rounded to bfloat16".
[[nodiscard]] std::string describe(const Noise& noise);

}  // namespace tensorferry
