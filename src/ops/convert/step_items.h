// Handles the rest of an Orbax step in a conversion: its metadata, its data iterator and its other items.
#pragma once
#include "ops/convert/translate.h"

namespace tensorferry {

// Calls translate(), and accounts for the rest of the source's step. `--to orbax` keeps the metadata, and the
// other items too unless the options or the path select one tree. Whatever is dropped is listed in
// `left_out`.
[[nodiscard]] Converted translate_step(Checkpoint source, const ConvertOptions& options);

// Returns whether a conversion carries all the items of a step. Merged weights are no longer those that the
// optimizer's state belongs to.
[[nodiscard]] inline bool keeps_step(const ConvertOptions& options) {
  return options.to == Target::kOrbax && !options.params_only && options.adapter.path.empty();
}

}  // namespace tensorferry
