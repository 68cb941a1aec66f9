// Orbax joins keys with dots and escapes nothing, so not every tree can be stored.
#pragma once
#include "core/tree.h"
#include "store/store.h"

namespace tensorferry::orbax {

// Throws Error if two leaves would share a name, or a name would not stay a key or folder of its own.
void require_distinct_names(const Tree& tree, bool ocdbt);

// Returns where the array with the stored name `name` lies in an item without OCDBT. On a disk, stock Orbax
// saves `a\b` as the folder `a/b`.
[[nodiscard]] std::string folder_of_array(const Location& item, const std::string& name);

}  // namespace tensorferry::orbax
