// The products of a forward pass, in float32, dispatched at run time to the best instruction set.
//
// Each result of multiply_panel() is summed in the order of the inputs. So it does not depend on the threads,
// on how many rows go together, or on whether the weights are held as bfloat16 or as float32.
#pragma once
#include <cstddef>
#include <cstdint>

#include "core/dtype.h"

namespace tensorferry {

// A matrix is held as panels of this many outputs, each of them [inputs, kPanelWidth] in C order.
inline constexpr std::int64_t kPanelWidth = 32;
// The rows to be multiplied are held in strips of this many inputs, each of them [rows, kStripWidth].
inline constexpr std::int64_t kStripWidth = 128;

struct PanelProduct {
  const float* strips;
  std::int64_t rows;
  std::int64_t inputs;
  const std::byte* panel;
  DType dtype;  // the panel's dtype: bfloat16 or float32
  float* out;
  std::int64_t out_stride;
  std::int64_t outputs;  // how many of the panel's outputs are wanted
};
void multiply_panel(const PanelProduct& product);

// `count` vectors of `size` values, each `stride` values after the last.
struct Vectors {
  const float* data;
  std::int64_t count;
  std::int64_t size;
  std::int64_t stride;
};
// Sets out[i] to the dot product of `x` and vector i.
void dot_each(const Vectors& vectors, const float* x, float* out);
// Sets `out` to the sum of weights[i] times vector i.
void weighted_sum(const Vectors& vectors, const float* weights, float* out);

}  // namespace tensorferry
