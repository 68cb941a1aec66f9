// Applies a recipe's rules, evaluated for one config, to tensors in either direction.
#pragma once
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/tree.h"
#include "recipe/recipe.h"

namespace tensorferry {

// One rule for one layer. The recipe must outlive it. For a library's rule, all that is called MaxText's here
// is that library's, under its plain paths.
struct Mapping {
  // For a stacked tensor, the member's number goes between `head` and `tail`.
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
  std::string gain;  // see Rule; it is written as ones, and multiplied in on the way back

  [[nodiscard]] bool folds() const { return scale != 1 || offset != 0; }
  [[nodiscard]] std::int64_t members() const { return std::max<std::int64_t>(stacked, 1); }
  [[nodiscard]] std::string hf_name(std::size_t part, std::int64_t member) const;
  [[nodiscard]] Shape hf_shape(std::size_t part) const;
  [[nodiscard]] Shape maxtext_shape(std::size_t part) const;
};

// Pads or truncates `axis` to `size`: `before` zeros, then as much of `tensor` as fits, then zeros.
[[nodiscard]] Tensor resized(const Tensor& tensor, int axis, std::int64_t size, std::int64_t before = 0);

// These return the trees that the mappings need, as zeros() of `dtype` unless a rule pins another dtype.
[[nodiscard]] Tree expected_hf(std::span<const Mapping> mappings, DType dtype);
[[nodiscard]] Tree expected_maxtext(std::span<const Mapping> mappings, DType dtype);

// Returns those of `mappings` whose Hugging Face weights are all in `tensors`, with the right shape and kind
// of dtype.
[[nodiscard]] std::vector<Mapping> mappings_within(std::vector<Mapping> mappings, const Tensors& tensors);

struct Mapped {
  Tree tree;
  DType source_dtype;  // the dtype of most source values, ignoring folded and pinned tensors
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
