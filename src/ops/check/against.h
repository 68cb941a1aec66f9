// Checks whether stock MaxText or transformers will load a checkpoint as a given model. Only metadata is
// read.
//
// check.cc implements check(): it checks that the checkpoint is intact, and calls check_against() to compare
// it with a model. If a conversion would make it load, fix_command.h builds that command for the report.
#pragma once
#include "format/checkpoint.h"
#include "tensorferry/check.h"

namespace tensorferry {

// Returns a report with only the verdict, the mismatches and their notes. `checkpoint` was opened from `url`.
// `against` is a config.json, a model folder, a MaxText model name or another checkpoint. The model has
// `layout`, which defaults to the other checkpoint's, or else to that of `checkpoint`.
[[nodiscard]] CheckReport check_against(const Checkpoint& checkpoint, const std::string& url,
                                        const std::string& against, std::optional<Layout> layout,
                                        const ModelOptions& model);

}  // namespace tensorferry
