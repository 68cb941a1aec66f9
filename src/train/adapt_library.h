// The part of adapt() for a target that is a library's model.
#pragma once
#include "core/findings.h"
#include "train/adapt.h"

namespace tensorferry {

struct LibraryFit : Findings {
  Tree tree;                   // the checkpoint's leaves, with the model's under the target's paths
  bool is_converted = false;   // the checkpoint has other names, so all that it gives is the model
  std::set<Path> new_factors;  // see Leniency
};

// Returns nullopt unless `target` holds a library's model, and the checkpoint a model or an adapter under
// names that are known. `found` are the checkpoint's tensors and strings.
[[nodiscard]] std::optional<LibraryFit> fit_to_library(const Checkpoint& checkpoint, const Tree& found,
                                                       const Tree& target, const AdaptOptions& options);

}  // namespace tensorferry
