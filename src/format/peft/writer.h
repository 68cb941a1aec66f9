// Gives factors the names and the adapter_config.json that PEFT loads.
#pragma once
#include "core/tree.h"
#include "view/merge.h"

namespace tensorferry::lora {

struct PeftFiles {
  Tree tree;
  std::string config;
};

// The model that an adapter is for.
struct PeftBase {
  std::string name;      // a path or a repository, or empty if it is not known
  std::string revision;  // the repository's branch, tag or commit, or empty for its main branch
  std::string owner;     // the class that holds the text model beside its towers, or empty if it has none
};

// Returns the files of a PEFT adapter. `factors` are keyed by the names of the weights, and all have the
// scale alpha / rank. `others` are the model's other weights, except a tower's.
[[nodiscard]] PeftFiles as_peft(const FactorMap& factors, std::int64_t rank, double alpha,
                                std::span<const std::string> others, bool has_tower, const PeftBase& base);

// Returns `value` without the last digits, which hold only rounding errors.
[[nodiscard]] double tidy(double value);

}  // namespace tensorferry::lora
