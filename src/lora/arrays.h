// Works out where the matrices that an adapter changes lie in their stored arrays, and merges it into those.
#pragma once
#include "lora/settings.h"
#include "recipe/factors.h"

namespace tensorferry::lora {

struct Change {
  std::string name;
  Tensor weight;
  Factors factors;
  DType dtype;  // the result's dtype
  std::optional<Quantization> quantization;
  DType kernel_dtype;     // the dtype from which the weight is quantized
  bool is_folded = true;  // it was quantized as MaxText holds it, with a constant folded in
};

// Where one layer's weight is in its stored array.
struct Place {
  int axis = 0;  // the first layer axis: 1, or 0 under param_scan_axis=0
  Shape layers;  // the sizes of the layer axes
  std::int64_t layer = 0;
};

[[nodiscard]] Place place_of(const Tensor& kernel);

// Merges into a Hugging Face weight, which is a matrix or a stack of them. `rule` is its mapping, or null.
[[nodiscard]] Tensor merged_matrix(const Change& change, const Mapping* rule);

// Merges into weights of MaxText's flat form, each a stored array or one layer of it. Returns each such array
// with all its changes applied.
[[nodiscard]] std::map<const Source*, Tensor> merged_kernels(std::span<const Change> changes);

// One of a library's weights, which is a stored array or one layer of it, and what changes in it.
struct LibraryChange {
  Tensor weight;
  const Mapping* mapping;
  std::vector<std::optional<Change>> parts;  // one for each Hugging Face weight that it holds
};

// Works like merged_kernels(), for a library's weights.
[[nodiscard]] std::map<const Source*, Tensor> merged_library_arrays(std::span<const LibraryChange> changes);

}  // namespace tensorferry::lora
