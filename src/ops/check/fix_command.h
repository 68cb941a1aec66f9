// Builds the command that rewrites a checkpoint in the form that stock MaxText loads.
#pragma once
#include <string>

#include "core/names.h"
#include "format/checkpoint.h"

namespace tensorferry {

// Returns a command that can be pasted into a shell. It selects the step and item that were opened from
// `url`, and its destination is a new folder beside the checkpoint.
[[nodiscard]] std::string fix_command(const Checkpoint& checkpoint, const std::string& url, Layout layout,
                                      bool params_only, const ModelOptions& model);

}  // namespace tensorferry
