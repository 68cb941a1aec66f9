// Whether stock MaxText or transformers will load a checkpoint as a given model. Only metadata is read.
#pragma once
#include "format/checkpoint.h"
#include "tensorferry/check.h"

namespace tensorferry {

// Returns a report that has only the verdict, the misfits and the notes on them. `checkpoint` was opened from
// `url`. `against` is a config.json, a model folder, a MaxText model name or another checkpoint. The model
// has `layout`; by default that of the other checkpoint, or else the checkpoint's own.
[[nodiscard]] CheckReport check_against(const Checkpoint& checkpoint, const std::string& url,
                                        const std::string& against, std::optional<Layout> layout,
                                        const ModelOptions& model);

}  // namespace tensorferry
