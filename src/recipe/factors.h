// Converts LoRA factors by the rule of the weight that they adapt.
//
// One axis of a matrix, the input, is the same in all tensors of a rule, and the other may be cut, joined or
// reordered. So each factor follows the rule along its own axis, with the rank in place of the other. Where
// tensors are joined, their ranks add up.
#pragma once
#include "recipe/bound_recipe.h"
#include "recipe/mapping.h"
#include "view/merge.h"

namespace tensorferry {

// Moves the factors of the mapping's tensors from `from`, which has the names of `naming`, to `to`. A folded
// constant goes into the scale. Throws Error if the rule's tensors are not matrices.
void map_factors(const Mapping& mapping, Naming naming, FactorMap& from, FactorMap& to);

// Describes the MaxText kernel of a Hugging Face matrix, as far as quantization needs it.
struct KernelForm {
  bool input_is_last = true;  // in the Hugging Face matrix
  std::int64_t inputs = 0;
  std::int64_t tiled_size = 0;  // the size of the kernel's last input axis
};
[[nodiscard]] KernelForm kernel_form(const Mapping& mapping);

// Returns the same update with another scale. The difference is folded into the columns' factor in float32.
[[nodiscard]] Factors with_scale(const Factors& factors, double scale);

// Pads the rank axis to `rank`, with `before` zeros in front and the rest behind, or truncates it to `rank`.
[[nodiscard]] Tensor with_rank(const Tensor& factor, std::int64_t rank, std::int64_t before = 0);

}  // namespace tensorferry
