// Says how _METADATA spells the kinds of leaves. The first spelling of a kind is the one that is written.
#pragma once
#include <array>

#include "core/tree.h"

namespace tensorferry::orbax {

struct LeafType {
  std::string_view name;
  Leaf::Kind kind;
};

// Arrays are written as np.ndarray, which loads without a target, and onto any sharding with one.
inline constexpr auto kLeafTypes = std::to_array<LeafType>({
    {"np.ndarray", Leaf::Kind::kArray},
    {"jax.Array", Leaf::Kind::kArray},
    {"jax.Array", Leaf::Kind::kRandomKey},
    {"scalar", Leaf::Kind::kScalar},
    {"string", Leaf::Kind::kString},
    {"None", Leaf::Kind::kNone},
    {"Dict", Leaf::Kind::kEmptyDict},
    {"List", Leaf::Kind::kEmptyList},
    {"Tuple", Leaf::Kind::kEmptyTuple},
    {"NamedTuple", Leaf::Kind::kEmptyTuple},
});

inline constexpr int kIndexKey = 1;
inline constexpr int kDictKey = 2;

}  // namespace tensorferry::orbax
