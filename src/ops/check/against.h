// Whether stock MaxText or transformers will load a checkpoint as a given model. Only metadata is read.
#pragma once
#include <optional>
#include <string>
#include <vector>

#include "format/checkpoint.h"
#include "tensorferry/check.h"

namespace tensorferry {

// All text but the names of misfits is escaped, and safe to print.
struct Verdict {
  bool matches = false;
  std::string diagnosis;  // what is wrong, the tensors that show it and the likely cause; empty if it matches
  std::string fix;        // a command that writes a checkpoint which does match, or empty
  std::vector<Misfit> missing, surplus, misshapen;
  std::vector<std::string> notes;
};

// `checkpoint` was opened from `url`. `against` is a config.json, a model folder, a MaxText model name or
// another checkpoint. The model has `layout`; by default that of the other checkpoint, or else the
// checkpoint's own.
[[nodiscard]] Verdict check_against(const Checkpoint& checkpoint, const std::string& url,
                                    const std::string& against, std::optional<Layout> layout,
                                    const ModelOptions& model);

}  // namespace tensorferry
