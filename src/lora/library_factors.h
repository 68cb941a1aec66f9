// A library's form of an adapter: `_lora_a` and `_lora_b` after the plain path of each weight.
#pragma once
#include "recipe/library_matrix.h"
#include "tensorferry/options.h"

namespace tensorferry::lora {

// Throws Error unless `factors` come in pairs of one rank.
void require_library_pairs(const Tree& factors);

// Returns `factors` by the Hugging Face names of `mappings`, which are a library's, each with the scale
// alpha / rank. Throws Error::Kind::kMismatch for a pair that fits none of them.
[[nodiscard]] FactorMap factors_from_library(const Tree& factors, std::span<const Mapping> mappings,
                                             double alpha);

struct LibraryAdapter {
  Tree factors;
  std::int64_t rank = 0;
  std::string module_path;  // a regular expression for just the modules that have factors
};

// Inverts factors_from_library(). The result has one rank, and the given scale. Matrices that are one weight
// in the library share their `a` if it has the same values, and otherwise their ranks add up.
[[nodiscard]] LibraryAdapter factors_for_library(const FactorMap& factors, std::span<const Mapping> mappings,
                                                 double scale, const Resources& resources);

}  // namespace tensorferry::lora
