// Checks whether stock MaxText or transformers will load a checkpoint as a given model. Only metadata is
// read.
//
// check.cc implements check(): it checks that the checkpoint is intact, and calls check_against() to compare
// it with a model. If a conversion would make it load, fix_command() builds that command for the report.
#pragma once
#include "core/names.h"
#include "format/checkpoint.h"
#include "tensorferry/check.h"

namespace tensorferry {

// Returns a report with only the verdict, the mismatches and their notes. `checkpoint` was opened from `url`.
// `against` is a config.json, a model folder, a MaxText model name or another checkpoint. The model has
// `layout`, which defaults to the other checkpoint's, or else to that of `checkpoint`.
[[nodiscard]] CheckReport check_against(const Checkpoint& checkpoint, const std::string& url,
                                        const std::string& against, std::optional<Layout> layout,
                                        const ModelOptions& model);

// Returns a command that can be pasted into a shell. It selects the step and item that were opened from
// `url`, and its destination is a new folder beside the checkpoint.
[[nodiscard]] std::string fix_command(const Checkpoint& checkpoint, const std::string& url, Layout layout,
                                      bool params_only, const ModelOptions& model);

}  // namespace tensorferry
