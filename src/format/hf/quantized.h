// Finds the FP8, int4 and FP4 weights of a Hugging Face tree, and their scales.
#pragma once
#include "core/findings.h"
#include "core/tree.h"
#include "core/value.h"

namespace tensorferry {

// Dequantizes the weights of `tree`, and gives them the names that they had before quantization.
// `quantization` is config.json's quantization_config, or null. The weights become bfloat16 unless another
// dtype is `wanted`: what bfloat16 cannot hold then becomes float32, so that it is rounded at most once.
// Throws Error for a method that is not known, and for a weight whose scales are missing or misshapen.
Findings dequantize_tree(Tree& tree, const Value& quantization, std::optional<DType> wanted);

// Returns the dtype to ask dequantize_tree() for, if its result is to be compared with `tree` or put into it.
[[nodiscard]] std::optional<DType> precision_of(const Tree& tree);

[[nodiscard]] bool has_packed_weights(const Tree& tree);

// Returns whether `path` names a tensor that scales a quantized weight, in this or any other common method.
[[nodiscard]] bool is_quantization_scale(const Path& path);

}  // namespace tensorferry
