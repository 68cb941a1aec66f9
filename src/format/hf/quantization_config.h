// Reads what config.json's quantization_config says of the weights, in each tool's spelling.
#pragma once
#include <vector>

#include "core/box.h"
#include "core/value.h"

namespace tensorferry {

// The forms that a model's weights may have. The tensors show which of them each weight has.
struct StatedForms {
  // These are rows and columns that one scale covers, where 0 stands for all.
  std::vector<Shape> float8_blocks;
  std::vector<Shape> int4_blocks;
  bool has_one_block = false;      // every FP8 weight has the first of `float8_blocks`
  bool has_packed_float4 = false;  // compressed-tensors' NVFP4 or MXFP4
  bool has_modelopt_float4 = false;
  bool has_float4_experts = false;  // an FP8 model whose experts are MXFP4, in int8
};

// `quantization` may be null. Throws Error, which names the form, if the weights cannot be dequantized
// exactly.
[[nodiscard]] StatedForms stated_forms(const Value& quantization);

}  // namespace tensorferry
