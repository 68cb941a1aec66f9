// MaxText's form of an adapter: `kernel_lora_a` [in, rank] and `kernel_lora_b` [rank, out] beside each
// kernel.
#pragma once
#include "maxtext/paths.h"
#include "recipe/factors.h"

namespace tensorferry::lora {

// What the leaves of the flat form that may share a stack have in common.
[[nodiscard]] std::string kind_of(const Path& path);

// `flat` holds only factors, in the flat form. The scale of each pair is alpha / rank. Throws Error unless
// they come in pairs of one rank.
[[nodiscard]] FactorMap pair_factors(const Tree& flat, double alpha);

// The inverse, for pairs that have one rank and one scale.
[[nodiscard]] Tree factor_leaves(const FactorMap& factors);

// How many leading axes of `kernel` are its input. Throws Error if the factors are not those of this kernel.
[[nodiscard]] int input_axes(const std::string& name, const Shape& kernel, const Factors& factors);

// From unwrapped factors to the tree that `lora.lora_restore_path` loads.
[[nodiscard]] Tree wrap_factors(Tree factors);

// A regular expression for just the modules that have factors in `tree`, which has `layers` layers if that is
// not 0.
[[nodiscard]] std::string module_path(const Tree& tree, std::int64_t layers);

}  // namespace tensorferry::lora
