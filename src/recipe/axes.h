// Rearranges, splits and joins tensors by a pattern in the manner of einops, in either direction:
//
//   (heads head_dim) embed -> embed heads head_dim
//   experts (mlp + mlp) embed -> experts embed mlp, experts embed mlp
//
// Commas separate the tensors of a side, and sums split a tensor into pieces. The nth piece on the left is
// the nth piece on the right, with its axes in another order.
#pragma once
#include <map>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/tensor.h"

namespace tensorferry {

// A name, a number, or a parenthesized sum of one or more products.
struct Axis {
  std::string name;
  std::vector<std::vector<Axis>> terms;
};

using Pattern = std::vector<Axis>;  // one tensor
using AxisSizes = std::map<std::string, std::int64_t>;

struct Axes {
  std::vector<Pattern> hf;
  std::vector<Pattern> maxtext;
  std::vector<std::string> names;  // the names of the axes that are not numbers
};

// With no arrow, both sides are alike. Throws Error, which starts with `where`, unless the pieces pair up.
[[nodiscard]] Axes parse_axes(std::string_view text, const std::string& where);

[[nodiscard]] bool has_sum(const Axis& axis);

// Returns the names and the numbers in `axis`, except 1.
[[nodiscard]] std::set<std::string> names_in(const Axis& axis);

// Throws Error if the tensor would be too large.
[[nodiscard]] Shape shape_of(const Pattern& pattern, const AxisSizes& sizes);

// `tensors` have one dtype, and the shapes of `from`.
[[nodiscard]] std::vector<Tensor> rearrange(std::span<const Tensor> tensors, std::span<const Pattern> from,
                                            std::span<const Pattern> to, const AxisSizes& sizes);

}  // namespace tensorferry
