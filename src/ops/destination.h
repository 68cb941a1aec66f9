// Decides whether a conversion or a save may write where it was told to.
#pragma once
#include "format/checkpoint.h"

namespace tensorferry {

// Throws Error if replacing `destination` would remove any of `source`.
void require_spared(const Location& destination, const Checkpoint& source, std::string_view role);

// Throws Error unless `destination` is free, or with `overwrite` is a checkpoint that holds none of `source`,
// if there is one.
void require_destination(const Location& destination, bool is_file, const Checkpoint* source, bool overwrite);

// What is wrong if the folder that will hold `where` lacks room for `bytes`, or else nothing.
[[nodiscard]] std::string lack_of_room(const Location& where, std::int64_t bytes, std::string_view purpose);

}  // namespace tensorferry
