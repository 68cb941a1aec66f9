// MaxText's FP8 models keep each kernel as float8_e4m3fn, beside a `_scale` with one float for each block.
//
// Loading dequantizes them like any other weights. A conversion from or to Hugging Face's block FP8 then
// takes the codes and the scales from under the dequantized weights, and moves both by the recipe's rules.
#pragma once
#include "weights/export.h"

namespace tensorferry {

// Dequantizes the kernels of `weights`, which have MaxText's names in any layout. `wanted` is as for
// dequantize_tree(). Throws Error for a kernel whose scales are missing or misshapen.
Findings dequantize_kernels(Tree& weights, std::optional<DType> wanted);

// If the model's name is that of an FP8 model, this gives `flat` the codes and the scales of `weights`, which
// have Hugging Face's names. Throws Error unless they have blocks that MaxText can hold.
void import_fp8_kernels(const ModelWeights& weights, Tree& flat, Converted& out);

// If `weights` are those of such a model, this gives `out`, their export, the codes and the scales again.
void export_fp8_kernels(const ModelWeights& weights, Converted& out);

// Makes the arguments of `out` name the FP8 model if its tree has FP8 kernels. Throws Error if they name that
// model and the tree has none.
void state_fp8_kernels(const BoundRecipe& model, Converted& out);

}  // namespace tensorferry
