// One of a library's weights as LoRA sees it: a matrix from its input axes to its other axes, or several such
// matrices along its first axis, as where keys and values are one tensor.
//
// qwix and the libraries' own LoRA make the factor `a` of the input axes and the rank, and `b` of the rank
// and all other axes. So the matrices of one weight share their `a`.
#pragma once
#include "recipe/mapping.h"
#include "view/merge.h"

namespace tensorferry {

class LibraryMatrix {
 public:
  enum class Role : std::uint8_t { kPart, kInput, kOutput };

  // `mapping` must outlive it. Throws Error if its weight is no such matrix.
  explicit LibraryMatrix(const Mapping& mapping);

  // Returns the role of each axis of the weight.
  [[nodiscard]] const std::vector<Role>& roles() const { return roles_; }
  [[nodiscard]] Shape a_shape(std::int64_t rank) const;
  [[nodiscard]] Shape b_shape(std::int64_t rank) const;

  // These convert the factors of one part. In the library's order, the rows are the inputs.
  [[nodiscard]] Factors to_library(const Factors& hf, std::size_t part) const;
  [[nodiscard]] Factors to_hf(const Factors& library, std::size_t part) const;

 private:
  // Returns the axes of a part's Hugging Face matrix that are its inputs, or else its outputs.
  [[nodiscard]] Pattern hf_axes(std::size_t part, Role role) const;
  [[nodiscard]] Tensor reordered(const Tensor& factor, Pattern from, Pattern to) const;

  const Mapping* mapping_;
  std::vector<Role> roles_;
  Pattern inputs_;
  Pattern outputs_;
};

}  // namespace tensorferry
