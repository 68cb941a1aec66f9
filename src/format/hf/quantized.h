// Finds the FP8 and MXFP4 weights of a Hugging Face tree, and their scales.
#pragma once
#include <string>
#include <vector>

#include "core/tree.h"
#include "core/value.h"
#include "tensorferry/convert.h"

namespace tensorferry {

struct Dequantized {
  Tree tree;  // under the names that the unpacked model has
  std::vector<LeftOut> left_out;
  std::vector<std::string> notes;
};

// `quantization` is config.json's quantization_config, or null. Throws Error for a method that is not known,
// and for a packed weight whose scales are missing or misshapen.
[[nodiscard]] Dequantized dequantize_tree(Tree tree, const Value& quantization);

// True for the name of a tensor that scales a packed weight, in this or any other common method.
[[nodiscard]] bool is_quantization_scale(const Path& path);

}  // namespace tensorferry
