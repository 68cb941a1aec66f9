// Brings two checkpoints to the nearest naming that they share.
#pragma once
#include "format/checkpoint.h"
#include "tensorferry/convert.h"

namespace tensorferry {

// Two checkpoints under one naming, for comparing. Trees that share their naming stay as they are.
struct Comparable {
  Tree a;
  Tree b;
  std::vector<std::string> notes;
};
[[nodiscard]] Comparable make_comparable(Checkpoint a, Checkpoint b, const ModelOptions& model);

// One note for each reason. `side` names the checkpoint, where there are two.
[[nodiscard]] std::vector<std::string> not_compared(const std::vector<LeftOut>& left_out,
                                                    const std::string& side = "");

}  // namespace tensorferry
