// A recipe's rules, worked out for one config, and applied to tensors in either direction.
#pragma once
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/tree.h"
#include "recipe/recipe.h"

namespace tensorferry {

// One rule for one layer. The recipe outlives it.
struct Mapping {
  // In a stack, the number of the member stands between the two.
  struct Name {
    std::string head;
    std::string tail;
  };

  const Rule* rule = nullptr;
  std::vector<Name> hf;
  std::vector<std::string> maxtext;
  std::int64_t stacked = 0;  // how many tensors each of `hf` stands for; 0 if it is just a name
  AxisSizes sizes;
  float scale = 1;
  float offset = 0;
  std::int64_t padded = 0;

  [[nodiscard]] bool folds() const { return scale != 1 || offset != 0; }
  [[nodiscard]] std::int64_t members() const { return std::max<std::int64_t>(stacked, 1); }
  [[nodiscard]] std::string hf_name(std::size_t part, std::int64_t member) const;
  [[nodiscard]] Shape hf_shape(std::size_t part) const;
  [[nodiscard]] Shape maxtext_shape(std::size_t part) const;
};

// With `size` indices on `axis`: `before` zeros, then as many of its own as fit, then zeros.
[[nodiscard]] Tensor resized(const Tensor& tensor, int axis, std::int64_t size, std::int64_t before = 0);

// The trees that the mappings need, as zeros() of `dtype` where no rule pins another.
[[nodiscard]] Tree expected_hf(std::span<const Mapping> mappings, DType dtype);
[[nodiscard]] Tree expected_maxtext(std::span<const Mapping> mappings, DType dtype);

struct Mapped {
  Tree tree;
  DType source_dtype;  // what most of the source's values have, folded and pinned ones apart
  // The Hugging Face tensors that to_hf() would otherwise give back in another dtype than they came in.
  std::map<std::string, DType> odd_dtypes;
};

// `source` matches the expected tree. With no `dtype` nothing is rounded, so folded tensors become float32.
[[nodiscard]] Mapped to_maxtext(std::span<const Mapping> mappings, const Tensors& source,
                                std::optional<DType> dtype);

// With no `dtype`, float32 folded tensors return to the dtype of the others.
[[nodiscard]] Mapped to_hf(std::span<const Mapping> mappings, const Tensors& source,
                           std::optional<DType> dtype, const std::map<std::string, DType>& odd_dtypes);

}  // namespace tensorferry
