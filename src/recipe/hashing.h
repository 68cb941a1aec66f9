// The functions of the recipe language that describe a table of hashed n-grams. They need exact 64-bit
// integers, which the language's arithmetic does not have.
#pragma once
#include "core/value.h"

namespace tensorferry {

inline constexpr std::int64_t kMaxHashHeads = 256;
inline constexpr std::int64_t kMaxHashRows = std::int64_t{1} << 31;

// Returns the `count` smallest primes that are at least `least`.
[[nodiscard]] Value::List primes_from(std::int64_t least, std::int64_t count);

// Returns the first `count` outputs of SplitMix64, after skipping one. Each is made odd, and so small that
// its product with a number below `bound` fits an int64.
[[nodiscard]] Value::List hash_multipliers(std::int64_t seed, std::int64_t bound, std::int64_t count);

}  // namespace tensorferry
