// Reads the msgpack file in which Orbax up to 0.5, and Flax, keep a tree. It may hold all of a model, so
// arrays are left where they are in the file, which a general msgpack library cannot do.
#pragma once
#include "core/tree.h"
#include "store/extent.h"

namespace tensorferry::orbax {

// An array that is stored separately comes back as a string: this prefix, and then its stored name.
inline constexpr std::string_view kPlaceholder = "PLACEHOLDER://";

[[nodiscard]] Tree decode_aggregate(const Extent& file);

}  // namespace tensorferry::orbax
