// Gives factors the names and the adapter_config.json that PEFT loads.
#pragma once
#include "core/tree.h"
#include "view/merge.h"

namespace tensorferry::lora {

struct PeftFiles {
  Tree tree;
  std::string config;
};
// `factors` are by the names of the weights, and all have the scale alpha / rank. `others` are the model's
// other weights, but for those of a tower. An empty `base` is not known.
[[nodiscard]] PeftFiles as_peft(const FactorMap& factors, std::int64_t rank, double alpha,
                                std::span<const std::string> others, bool has_tower, const std::string& base);

// `value` without the last digits, which hold only the errors of arithmetic.
[[nodiscard]] double tidy(double value);

}  // namespace tensorferry::lora
