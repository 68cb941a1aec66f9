// Brings two checkpoints to the nearest naming that they share.
//
// diff.cc opens both checkpoints, makes a Comparable of them, pairs its leaves with match/, and compares
// their values on the engine. comparable.cc aligns models, and adapters.cc aligns LoRA adapters.
#pragma once
#include "format/checkpoint.h"
#include "tensorferry/convert.h"

namespace tensorferry {

// Two checkpoints under one naming, for comparing. Scanned layers are cut apart.
struct Comparable {
  Tree a;
  Tree b;
  std::vector<std::string> notes;
};
[[nodiscard]] Comparable make_comparable(Checkpoint a, Checkpoint b, const ModelOptions& model);

// Brings two adapters to one form. Returns, as text leaves of each, the settings in which they differ.
[[nodiscard]] Comparable align_adapters(Checkpoint& a, Checkpoint& b, const ModelOptions& model);

}  // namespace tensorferry
