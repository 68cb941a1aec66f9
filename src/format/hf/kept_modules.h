// Names the modules of a quantized model that are not quantized, as its quantization_config lists them. A
// loader takes every linear layer that the list misses for a quantized one.
#pragma once
#include <set>

#include "core/tree.h"
#include "core/value.h"

namespace tensorferry {

struct KeptModules {
  std::set<std::string> quantized;
  std::set<std::string> kept;  // those that have a tensor of two or more axes
};

// `is_quantized` is asked for each tensor's name.
[[nodiscard]] KeptModules modules_of(const Tree& tree,
                                     const std::function<bool(const std::string&)>& is_quantized);

// Returns `modules_to_not_convert` of `quant_method: fp8`: full names, which each loader renames as it does
// the weights.
[[nodiscard]] Value::List modules_to_not_convert(const KeptModules& modules);

// Returns compressed-tensors' `ignore`. transformers matches it against its own names for the modules, whose
// beginnings may not be those of the files, so it is made of patterns.
[[nodiscard]] Value::List ignored_modules(const KeptModules& modules);

}  // namespace tensorferry
