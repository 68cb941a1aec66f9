// Orbax joins keys with dots and escapes nothing, so not every tree can be stored.
#pragma once
#include "core/tree.h"

namespace tensorferry::orbax {

// Throws Error if two leaves would share a name, or a name would not stay a key or folder of its own.
void require_distinct_names(const Tree& tree, bool ocdbt);

}  // namespace tensorferry::orbax
