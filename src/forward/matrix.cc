#include "forward/matrix.h"

#include "kernel/product.h"
#include "view/views.h"

namespace tensorferry {

Matrix::Matrix(const std::string& name, Tensor weights, const Tensor& bias)
    : name(name), inputs(weights.shape()[0]), outputs(weights.shape()[1]) {
  const bool is_narrow = weights.dtype() == DType::kBfloat16 && (!bias || bias.dtype() == DType::kBfloat16);
  const DType dtype = is_narrow ? DType::kBfloat16 : DType::kFloat32;
  weights = cast(weights, dtype);
  if (bias) weights = concat({{weights, reshape(cast(bias, dtype), {1, outputs})}}, 0);
  const std::int64_t rows = weights.shape()[0];
  const std::int64_t padded = round_up(outputs, kPanelWidth);
  if (padded > outputs) weights = concat({{weights, zeros(dtype, {rows, padded - outputs})}}, 1);
  panels = {{{name}}, transpose(reshape(weights, {rows, padded / kPanelWidth, kPanelWidth}), {{1, 0, 2}})};
}

}  // namespace tensorferry
