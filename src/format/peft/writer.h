// Gives factors the names and the adapter_config.json that PEFT loads.
#pragma once
#include "core/tree.h"
#include "view/merge.h"

namespace tensorferry::lora {

struct PeftFiles {
  Tree tree;
  std::string config;
};
// Returns the files of a PEFT adapter. `factors` are keyed by the names of the weights, and all have the
// scale alpha / rank. `others` are the model's other weights, except a tower's. `base` is empty if it is not
// known.
[[nodiscard]] PeftFiles as_peft(const FactorMap& factors, std::int64_t rank, double alpha,
                                std::span<const std::string> others, bool has_tower, const std::string& base);

// Returns `value` without the last digits, which hold only rounding errors.
[[nodiscard]] double tidy(double value);

}  // namespace tensorferry::lora
