// MaxText's form of an adapter: `kernel_lora_a` [in, rank] and `kernel_lora_b` [rank, out] beside each
// kernel.
#pragma once
#include "maxtext/paths.h"
#include "recipe/factors.h"

namespace tensorferry::lora {

// Returns a key that is equal for leaves of the flat form that may be stacked together.
[[nodiscard]] std::string kind_of(const Path& path);

// `flat` holds only factors, in the flat form. The scale of each pair is alpha / rank. Throws Error unless
// they come in pairs of one rank.
[[nodiscard]] FactorMap pair_factors(const Tree& flat, double alpha);

// Inverts pair_factors(), for pairs that have one rank and one scale.
[[nodiscard]] Tree factor_leaves(const FactorMap& factors);

// Returns how many leading axes of `kernel` are inputs. Throws Error if the factors do not fit the kernel.
[[nodiscard]] int input_axes(const std::string& name, const Shape& kernel, const Factors& factors);

// Wraps factors into the tree that `lora.lora_restore_path` loads.
[[nodiscard]] Tree wrap_factors(Tree factors);

// Returns a regular expression that matches exactly the modules that have factors in `tree`. `layers` is the
// model's number of layers, or 0 if unknown.
[[nodiscard]] std::string module_path(const Tree& tree, std::int64_t layers);

}  // namespace tensorferry::lora
