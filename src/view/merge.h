// A stored array with a low-rank change added as it is read. It keeps the array's chunks, so the planner
// streams it as it would the array itself. Beyond the budget it holds the factors and scales of the chunks
// that are being read, and a few MiB of recent ones.
#pragma once
#include <map>
#include <optional>
#include <vector>

#include "core/tensor.h"
#include "kernel/low_rank.h"

namespace tensorferry {

// The change to a matrix [m, n]: scale * rows * transpose(columns). For a stack of matrices, such as fused
// experts, both factors have an extra leading axis.
struct Factors {
  Tensor rows;     // [m, rank]
  Tensor columns;  // [n, rank]
  double scale = 1;

  [[nodiscard]] std::int64_t rank() const { return rows.shape().back(); }
  [[nodiscard]] Factors transposed() const { return {columns, rows, scale}; }
};

// Maps a weight's Hugging Face name, or its joined path in the flat form, to its factors. Rows and columns
// are that weight's.
using FactorMap = std::map<std::string, Factors>;

struct Merge {
  // An array holds a matrix for each index of its member axes. The last axis counts columns.
  enum class Axis : std::uint8_t { kMember, kRow, kColumn };

  std::vector<Axis> axes;
  std::vector<Factors> members;  // in C order; a member without factors stays as it is
  DType dtype;                   // the dtype of the result
  std::optional<Quantizer> quantizer;
  std::vector<Grouping> groupings;  // one for each axis, if there is a quantizer
};

// Returns the one stored array below `weight` with `merge` applied. The result has that array's shape,
// whatever views lie between.
[[nodiscard]] Tensor merged(const Tensor& weight, Merge merge);

// Returns where the first element of `view` is in its stored array.
[[nodiscard]] Shape stored_origin(const Tensor& view);

}  // namespace tensorferry
