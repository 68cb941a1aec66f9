// A weight matrix in the layout that the matmul kernel reads: panels of kPanelWidth outputs.
#pragma once
#include <string>

#include "core/tree.h"

namespace tensorferry {

class WeightPrefetcher;

struct Matrix {
  // `weights` is [inputs, outputs]. `bias` may be unset; it becomes the weight of one more input, which is 1.
  Matrix(const std::string& name, Tensor weights, const Tensor& bias);

  [[nodiscard]] std::int64_t panel_count() const { return panels.tensor.shape()[0]; }
  [[nodiscard]] std::int64_t panel_rows() const { return panels.tensor.shape()[1]; }
  [[nodiscard]] std::int64_t panel_bytes() const { return panels.tensor.bytes() / panel_count(); }

  std::string name;
  std::int64_t inputs;
  std::int64_t outputs;
  Leaf panels;  // [panels, inputs, kPanelWidth], in bfloat16 or float32

  // The panels are either resident in memory, or read through a prefetcher at each use.
  const std::byte* kept = nullptr;
  WeightPrefetcher* prefetcher = nullptr;
  std::size_t first_part = 0;  // the index of its first part in the prefetcher's schedule
};

}  // namespace tensorferry
