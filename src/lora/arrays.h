// Works out how the matrices that an adapter changes lie in their stored arrays, and merges it into those.
#pragma once
#include "lora/settings.h"
#include "recipe/factors.h"

namespace tensorferry::lora {

struct Change {
  std::string name;
  Tensor weight;
  Factors factors;
  DType dtype;  // of the result
  std::optional<Quantization> quantization;
  DType kernel_dtype;  // in which it is quantized
};

// The weight is one of Hugging Face: a matrix or a stack of them. `rule` is its own, or null.
[[nodiscard]] Tensor merged_matrix(const Change& change, const Mapping* rule);

// Each weight is one of MaxText's flat form: a stored array, or one layer of it. Returns each such array with
// all its changes.
[[nodiscard]] std::map<const Source*, Tensor> merged_kernels(std::span<const Change> changes);

}  // namespace tensorferry::lora
