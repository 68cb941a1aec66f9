// Tells a checkpoint, which --overwrite may remove, from what would be lost with it.
#pragma once
#include "format/checkpoint.h"

namespace tensorferry {

// The first name in `where` that is no part of one checkpoint, whole or not. Its own name if it is none at
// all. `carried` are files that the new output has too.
[[nodiscard]] std::optional<std::string> stranger_in(const Location& where, const ModelFiles& carried);

}  // namespace tensorferry
