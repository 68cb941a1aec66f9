// What a conversion does with the rest of an Orbax step: its metadata, its iterator and its other items.
#pragma once
#include "ops/convert/translate.h"

namespace tensorferry {

// Like translate(), and accounts for the rest of the source's step. `--to orbax` keeps the metadata, and the
// other items too unless the options or the path choose one tree. What is not kept is in `left_out`.
[[nodiscard]] Converted translate_step(Checkpoint source, const ConvertOptions& options);

}  // namespace tensorferry
